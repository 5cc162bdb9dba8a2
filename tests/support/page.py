"""The gateway's page in headless Chromium. DASHBOARD_SCREENSHOTS names a folder for pictures of it."""

import contextlib
import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

DESKTOP = {"viewport": {"width": 1280, "height": 720}}
PHONE = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "has_touch": True}
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_QUIET += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
# Each window would load two pages for its address bar, which takes longer than most tests do.
_OFF = ["WebUIOmniboxPopup", "WebUIOmniboxAimPopup"]
# Chromium takes only the last such list, so this repeats what matters of Playwright's own.
_OFF += ["AvoidUnnecessaryBeforeUnloadCheckSync", "DestroyProfileOnBrowserClose", "PaintHolding", "HttpsUpgrades"]
_OFF += ["AimEnabled", "MediaRouter", "NetworkTimeServiceQuerying", "OptimizationHints", "PreconnectToSearch"]
_QUIET += [f"--disable-features={','.join(_OFF)}"]
_TIMEOUT_MS = 60_000

# Records the chat requests. With `scripted`, they do not reach the gateway, and `feed` writes their answers.
_WATCH_CHATS = """
window.requests = [];
const realFetch = fetch;
window.fetch = async (path, options) => {
  if (!path.endsWith("completions")) return realFetch(path, options);
  requests.push(JSON.parse(options.body));
  if (!window.scripted) return realFetch(path, options);
  const start = (stream) => {
    window.feed = (text) => stream.enqueue(new TextEncoder().encode(text));
    options.signal.addEventListener("abort", () => stream.error(options.signal.reason));
  };
  return new Response(new ReadableStream({ start }));
};
"""


@contextlib.contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("the page's tests need `chromium` on the PATH")
    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_QUIET) as browser:
        yield browser


def event(chunk):
    return f"data: {json.dumps(chunk)}\n\n"


def delta(**fields):
    return event({"choices": [{"delta": fields}]})


def ending(finish_reason="stop"):
    return event({"choices": [{"delta": {}, "finish_reason": finish_reason}]}) + "data: [DONE]\n\n"


class Tab:
    """One tab, as a person uses it. `problems` gets script errors, policy violations and requests to elsewhere."""

    def __init__(self, context, url, problems, *, is_scripted):
        self.page = context.new_page()
        self.page.set_default_timeout(_TIMEOUT_MS)
        self.page.add_init_script(f"window.scripted = {json.dumps(is_scripted)};{_WATCH_CHATS}")
        self.page.on("pageerror", problems.append)
        self.page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        self.page.on("request", lambda sent: sent.url.split("/")[2] != url.split("/")[2] and problems.append(sent.url))
        self.prompt = self.page.get_by_label("Your message")
        self.questions = self.page.locator(".user .bubble")
        self.answers = self.page.locator(".assistant > .markdown")
        self.titles = self.page.locator("#chat-list .title")
        self.page.goto(url)

    def __call__(self, selector):
        return self.page.locator(selector)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def wait_for_the_swarm(self):
        expect(self("#summary")).to_contain_text("node")

    def send(self, text):
        self.prompt.fill(text)
        self.button("Send").click()

    def feed(self, *events):
        self.page.evaluate("(text) => feed(text)", "".join(events))

    def finish(self, text, finish_reason="stop"):
        self.feed(delta(content=text), ending(finish_reason))
        expect(self("#send")).to_have_text("Send")

    def exchange(self, question, answer):
        self.send(question)
        self.finish(answer)

    def tab_to(self, target, key="Tab"):
        for _ in range(40):
            self.page.keyboard.press(key)
            if target.evaluate("(target) => target === document.activeElement"):
                return
        pytest.fail(f"The keyboard does not reach {target}.")

    @property
    def last_request(self):
        return self.page.evaluate("requests.at(-1)")

    @property
    def last_messages(self):
        return [(message["role"], message["content"]) for message in self.last_request["messages"]]

    @property
    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")

    def too_wide(self):
        """Name what scrolls sideways, but for the code and tables that are meant to."""
        return self.page.evaluate("""[...document.querySelectorAll("html, body, #scroller, .panel, dialog")]
            .filter((box) => box.scrollWidth > Math.min(box.clientWidth, screen.width))
            .map((box) => box.id || box.tagName)""")

    def picture(self, name):
        folder = os.environ.get("DASHBOARD_SCREENSHOTS")
        if folder:
            self.page.screenshot(path=f"{folder}/{name}.png")
