"""The dashboard in headless Chromium. DASHBOARD_SCREENSHOTS names a folder for pictures of it."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support import checkpoints
from support.gateways import gateway_for
from support.swarms import wait_until

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
QUIET += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
SOON = {"timeout": 60_000}


@pytest.fixture
def page():
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("the dashboard's test needs `chromium` on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        yield browser.new_page(viewport={"width": 1100, "height": 640})


def picture(page, name):
    if folder := os.environ.get("DASHBOARD_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def test_a_flood_of_tokens_is_laid_out_together_and_not_token_by_token(page, threaded, tiny):
    threaded.start((0, 6))
    event = 'data: {"choices": [{"delta": {"content": "word "}}]}\n\n'
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=event * 5000 + "data: [DONE]\n\n"))
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable")
    with gateway_for(threaded, tiny) as gateway:
        page.goto(gateway.url)
        expect(page.locator(".model")).to_contain_text("All 6 layers are served", **SOON)
        page.locator("#prompt").fill("Go")
        page.keyboard.press("Enter")
        page.wait_for_function("() => document.querySelector('.assistant')?.textContent.length === 25000", **SOON)
    metrics = {each["name"]: each["value"] for each in devtools.send("Performance.getMetrics")["metrics"]}
    assert metrics["LayoutCount"] < 500


def test_coverage_a_chat_by_keyboard_a_failover_a_gap_and_markup_that_stays_text(page, local, tmp_path):
    model = checkpoints.parrot(tmp_path / "parrot", ":<b>ok ", " <")
    model = checkpoints.copy_of(model, tmp_path / "long", max_position_embeddings=100_000)  # minutes of that
    first, *_ = local.start_all([(0, 3), (3, 6), (3, 6)], model=model, name=MARKUP)
    problems, addresses = [], set()
    page.on("pageerror", problems.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
    page.on("request", lambda request: addresses.add(request.url.split("/")[2]))
    with gateway_for(local, model, options=["--api-key", "sesame"]) as gateway:
        page.goto(gateway.url)
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator(".model h2")).to_have_text(MARKUP, **SOON)
        expect(page.locator(".model")).to_contain_text("All 6 layers are served", **SOON)
        expect(page.locator("tbody.serving")).to_have_count(3, **SOON)

        page.get_by_text("Go to the chat").focus()
        page.keyboard.press("Enter")
        page.keyboard.type(MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator("#route li")).to_have_count(2, **SOON)
        victim = next(node for node in local.nodes if node.peer_id[:8] == page.locator("#route code").last.inner_text())
        victim.kill()
        expect(page.locator(".failover")).to_contain_text(f"{victim.peer_id[:8]} (layers 3:6) dropped out", **SOON)
        expect(page.locator(".assistant")).to_contain_text("<b>ok <b>ok", **SOON)
        expect(page.locator("#speed")).to_contain_text("tokens/s", **SOON)
        page.keyboard.press("Escape")
        expect(page.locator("#send")).to_have_text("Send", **SOON)
        expect(page.locator("#route li").first).to_contain_text("there", **SOON)
        expect(page.locator("tbody.gone")).to_contain_text(victim.peer_id[:8], **SOON)
        picture(page, "failover")

        first.kill()
        expect(page.locator(".model")).to_contain_text("Missing layers 0:3", **SOON)
        expect(page.locator(".coverage > span")).to_have_count(1, **SOON)
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.emulate_media(color_scheme="dark")
        page.set_viewport_size({"width": 360, "height": 700})
        wait_until(lambda: page.evaluate("getComputedStyle(document.body).backgroundColor") != light)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        picture(page, "phone")
        assert (page.locator("img, b").count(), problems, addresses) == (0, [], {gateway.url.split("/")[2]})
