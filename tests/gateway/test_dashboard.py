"""The page, in one browser against one swarm. A scripted tab gets its answers from the test instead of the model."""

import contextlib
import json
import re
import shlex
import subprocess

import psutil
import pytest
from playwright.sync_api import expect

from layerswarm.sim_net.processes import LocalSwarm
from support import checkpoints
from support.gateways import gateway_for
from support.page import DESKTOP, PHONE, Tab, chromium, delta, event
from support.swarms import COMMAND, call_command, wait_until

pytestmark = pytest.mark.slow

KEY = "sesame"
MARKUP = "<img src=x onerror=alert(1)>"
CONTEXT = 100_000
CODE = 'def greet(name):  # a line that is much too long for the screen of a phone\n    return f"<b>{name}</b>" * 2'
RICH = f"""## A greeting

This is **bold**, `inline` and a [link](https://example.org/a).

```python
{CODE}
```

3. Three
   - nested
4. Four

| name | a heading that makes the table wide | size |
|---|---|--:|
| one &amp; two | {"unbroken" * 6} | 12 |

> Quoted."""
ELSEWHERE = "http://127.0.0.1:1/leak"
HOSTILE = f"""{MARKUP} <script>alert(1)</script> <style>*{{background:url({ELSEWHERE})}}</style>

<iframe src="{ELSEWHERE}"></iframe><link rel=prefetch href={ELSEWHERE}><meta http-equiv=refresh content="0;{ELSEWHERE}">

![far]({ELSEWHERE}) ![near](/leak) ![inline](data:image/png;base64,AAAA) ![by reference][picture]

[a](javascript:alert(1)) [b](JaVa&#9;ScRiPt:alert(1)) [c](data:text/html,x) [d](/leak) [e](//127.0.0.1:1/leak)
<javascript:alert(1)> [f](file:///leak) [g]({ELSEWHERE} "\\" onmouseover=\\"alert(1)") &lt;b&gt;

```"><img src=/leak>
</code></pre><img src=/leak>
```

{">" * 5000} deep

{"*" * 5000}emphatic{"*" * 5000}

{"[" * 5000}

[picture]: {ELSEWHERE}
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It answers anything with `<b>ok <b>ok …`, for minutes."""
    folder = tmp_path_factory.mktemp("page")
    parrot = checkpoints.parrot(folder / "short", ":<b>ok ", " <")
    return checkpoints.copy_of(parrot, folder / "a parrot", max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def secret_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "our friends.key"
    call_command("secret", path).check_returncode()
    return path


@pytest.fixture(scope="module")
def swarm(browser, model, secret_file, home):
    with LocalSwarm(model, home / "cache") as local:
        local.start_all([(0, 3), (3, 6), (3, 6)], name=MARKUP, secret_file=secret_file)
        yield local


@pytest.fixture(scope="module")
def gateway(swarm, model, secret_file):
    with gateway_for(swarm, model, options=["--api-key", KEY, "--secret-file", secret_file]) as started:
        yield started


@pytest.fixture(scope="module")
def until_the_last_test():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def visit(browser, gateway):
    """Opens a tab. Those of one test share their storage."""
    problems = []
    contexts = []

    def open_tab(url=gateway.url, *, is_scripted=True, screen=DESKTOP, has_key=True, first=""):
        if not contexts:
            contexts.append(browser.new_context(**screen, permissions=["clipboard-read", "clipboard-write"]))
            contexts[0].add_init_script(f"sessionStorage.setItem('key', '{KEY}');" * has_key + first)
        tab = Tab(contexts[0], url, problems, is_scripted=is_scripted)
        if has_key:
            tab.wait_for_the_swarm()
        return tab

    yield open_tab
    contexts[0].close()
    assert not problems


def test_markdown_and_folded_thoughts_are_drawn_alike_however_they_arrive_and_can_be_copied(visit):
    tab = visit()
    tab.picture("empty")
    tab.send("Show me *everything*")
    tab.feed(delta(reasoning_content="They want **all**."))
    expect(tab(".thought summary")).to_have_text("Thinking…")
    expect(tab.page.get_by_text("They want")).to_be_hidden()
    for start in range(0, len(RICH), 37):
        drawn = tab.answers.inner_html()
        tab.feed(delta(content=RICH[start : start + 37]))
        wait_until(lambda drawn=drawn: tab.answers.inner_html() != drawn)
    tab.finish("")
    expect(tab.questions).to_have_text("Show me *everything*")
    expect(tab(".markdown :is(h2, strong, a, ol[start='3'] ul, td.right, blockquote, .keyword)")).to_have_text(
        ["A greeting", "bold", "link", "def", "return", "nested", "12", "Quoted."]
    )
    expect(tab("td").first).to_have_text("one & two")
    tab.picture("markdown")
    tab.button("Copy the code").click()
    wait_until(lambda: tab.clipboard == CODE)
    tab.page.evaluate("navigator.clipboard.writeText = undefined")  # as on plain HTTP
    tab.button("Copy").click()
    wait_until(lambda: tab.clipboard == RICH)
    tab(".thought summary").click()
    expect(tab(".thought strong")).to_have_text("all")

    light = tab.page.evaluate("getComputedStyle(document.body).backgroundColor")
    tab.page.emulate_media(color_scheme="dark")
    expect(tab("body")).not_to_have_css("background-color", light)
    tab.picture("dark")
    streamed = tab.answers.inner_html().replace(' data-copied=""', "")
    tab.page.reload()
    assert tab.answers.inner_html() == streamed


def test_hostile_markdown_stays_text_and_fetches_nothing(visit):
    tab = visit()
    asked = []
    tab.page.on("request", lambda request: asked.append(request.url))
    tab.send(MARKUP)
    tab.feed(delta(reasoning_content=HOSTILE))
    tab(".thought summary").click()
    tab.finish(HOSTILE)
    for text in (MARKUP, "<script>alert(1)</script>", "Image: far", "<b>", "</code></pre>", "deep", "emphatic"):
        expect(tab.answers).to_contain_text(text)
    made = tab("#turns .markdown *").evaluate_all("(all) => all.map((one) => [one.localName, one.getAttributeNames()])")
    assert {tag for tag, _ in made} <= {"div", "p", "br", "span", "a", "pre", "code", "button"}
    assert {name for _, names in made for name in names} <= {
        *("class", "href", "title", "target", "rel", "type", "data-action", "aria-label")
    }
    links = tab("#turns a").evaluate_all("(all) => all.map((link) => [link.protocol, link.title === link.href])")
    assert {tuple(link) for link in links} == {("http:", True)}
    assert (tab("img").count(), tab.too_wide()) == (0, [])
    with pytest.raises(Exception, match="TrustedHTML"):
        tab.page.evaluate("document.body.innerHTML = '<b>'")
    with tab.page.expect_response("**/swarm"):
        tab.picture("hostile")
    assert {url.rpartition("/")[2] for url in asked} == {"swarm"}


def test_a_flood_of_tokens_is_laid_out_together_and_leaves_the_reader_alone(visit):
    tab = visit()
    tab.send("Go")
    tab.feed(delta(content="First.\n\n" + "A paragraph.\n\n" * 100))
    expect(tab(".markdown p").last).to_be_in_viewport()
    tab(".markdown p").first.scroll_into_view_if_needed()
    tab(".markdown p").first.select_text()
    expect(tab.button("Go to the end")).to_be_visible()
    devtools = tab.page.context.new_cdp_session(tab.page)
    devtools.send("Performance.enable")
    tab.feed(*[delta(content="word ")] * 5000)
    expect(tab(".markdown p").last).to_have_text("word " * 5000)
    metrics = {each["name"]: each["value"] for each in devtools.send("Performance.getMetrics")["metrics"]}
    assert 0 < metrics["LayoutCount"] < 100
    tab.finish("")
    assert tab.page.evaluate("getSelection().toString().trim()") == "First."
    expect(tab(".markdown p").first).to_be_in_viewport()
    tab.send("More")
    expect(tab(".activity")).to_be_in_viewport()


def test_the_model_gets_what_is_on_screen_after_a_stop_a_failure_and_the_end_of_the_context(visit):
    tab = visit()
    tab.send("One")
    tab.feed(delta(content="Half"))
    expect(tab.answers).to_have_text("Half")
    tab.button("Stop").click()
    expect(tab(".ending")).to_contain_text("Stopped.")
    tab.send("Two")
    tab.feed(event({"error": {"message": f"Node {MARKUP} left.", "code": "no_route"}}))
    expect(tab(".ending.failed")).to_contain_text(f"Failed. Node {MARKUP} left.")
    tab.page.clock.install()
    tab.button("Retry").click()
    assert tab.last_messages == [("user", "One"), ("assistant", "Half"), ("user", "Two")]
    tab.page.clock.fast_forward(61_000)
    expect(tab(".ending.failed")).to_contain_text("stopped in the middle")
    expect(tab(".versions")).to_have_count(0)
    tab.send("Three")
    assert tab.last_messages == [("user", "One"), ("assistant", "Half"), ("user", "Two\n\nThree")]
    tab.finish("Long", "length")
    expect(tab(".ending.context")).to_contain_text("filled the model's context")
    tab.picture("endings")
    tab.button("Start a new chat").click()
    tab.exchange("Four", "Fine")
    assert tab.last_messages == [("user", "Four")]


def test_by_keyboard_alone_a_chat_is_asked_again_edited_deleted_and_brought_back(visit):
    tab = visit()
    keyboard = tab.page.keyboard
    keyboard.type("One")
    keyboard.press("Shift+Enter")
    keyboard.type("line\n")
    tab.finish("A")
    keyboard.type("Two\n")
    tab.finish("B")
    tab.tab_to(tab.button("Ask again"), "Shift+Tab")
    keyboard.press("Enter")
    tab.feed(delta(content="C"))
    expect(tab.answers).to_have_text(["A", "C"])
    keyboard.press("Escape")
    expect(tab(".ending.stopped")).to_be_visible()
    assert tab.last_messages == [("user", "One\nline"), ("assistant", "A"), ("user", "Two")]

    tab.tab_to(tab.page.get_by_label("Edit").first, "Shift+Tab")
    keyboard.type("\n dropped")
    keyboard.press("Escape")
    keyboard.type("\n more\n")
    tab.finish("D")
    assert tab.last_messages == [("user", "One\nline more")]
    tab.tab_to(tab.button("Earlier version"), "Shift+Tab")
    keyboard.press("Enter")
    expect(tab.answers).to_have_text(["A", "C"])
    tab.tab_to(tab.button("Earlier version"))
    keyboard.press("Enter")
    expect(tab.answers).to_have_text(["A", "B"])

    tab.tab_to(tab.prompt)
    keyboard.type("A draft")
    tab.tab_to(tab.button("Delete One line"), "Shift+Tab")
    keyboard.press("Enter")
    expect(tab.answers).to_have_count(0)
    assert tab.page.evaluate("Object.keys(localStorage)") == []
    tab.picture("deleted")
    keyboard.press("Enter")
    tab.page.reload()
    expect(tab.answers).to_have_text(["A", "B"])
    expect(tab.prompt).to_have_value("A draft")


def test_chats_drafts_and_half_an_answer_outlast_a_reload_and_travel_in_a_file(visit, tmp_path):
    tab = visit()
    tab.exchange("Bees", "They buzz.")
    tab.prompt.fill("And wasps?")
    tab.button("New chat").click()
    expect(tab.prompt).to_have_value("")
    tab.send("Ants")
    tab.feed(delta(content="They cra"))
    expect(tab.answers).to_have_text("They cra")
    tab.page.reload()
    expect(tab.answers).to_have_text("They cra")
    expect(tab(".ending.unfinished")).to_be_visible()
    expect(tab.titles).to_have_text(["Ants", "Bees"])
    tab.page.get_by_label("Search").fill("BUZZ")
    tab.titles.click()
    expect(tab.prompt).to_have_value("And wasps?")

    with tab.page.expect_download() as download:
        tab.button("Export the chats").click()
    exported = json.loads(download.value.path().read_text())
    tab.page.evaluate("localStorage.clear()")
    tab.page.reload()
    damaged = exported | {"chats": [exported["chats"][0], exported["chats"][1] | {"leaf": 9}]}
    for content, says in ((damaged, "Chat 2 of"), (exported, "Added 2 chats."), (exported, "Added 0 chats.")):
        (tmp_path / "chats.json").write_text(json.dumps(content))
        tab("#file").set_input_files(tmp_path / "chats.json")
        expect(tab("#imported")).to_contain_text(says)
    expect(tab.titles).to_have_text(["Ants", "Bees"])


def test_a_record_of_version_1_opens_and_damaged_or_later_ones_are_left_as_they_are(visit):
    answer = {"role": "assistant", "parent": 0, "content": "Hello", "thought": "", "ending": "done", "error": ""}
    messages = [{"role": "user", "parent": -1, "content": "Hi"}, answer | {"notes": [], "speed": "2 tokens"}]
    settings = {"system": "Be brief.", "thinks": True, "sampling": {"top_k": 3}}
    sound = {"id": "a", "title": "Old", "changedAt": 1, "model": "m", "settings": settings, "messages": messages}
    circle = sound | {"id": "c", "leaf": 0, "messages": [{"role": "user", "parent": 0, "content": ""}]}
    records = {
        "layerswarm.v1.chat.a": json.dumps(sound | {"leaf": 1}),
        "layerswarm.v1.chat.b": '{"id": "b", "messages": [',
        "layerswarm.v1.chat.c": json.dumps(circle),
        "layerswarm.v1.settings": "[[",
        "layerswarm.v2.chat.d": "{}",
    }
    tab = visit(first=f"Object.assign(localStorage, {json.dumps(records)});")
    expect(tab("#damaged")).to_contain_text("2 saved chats cannot be read")
    tab.titles.click()
    tab.exchange("Again", "Yes")
    assert tab.last_messages == [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Again")]
    assert (tab.last_request["model"], tab.last_request["top_k"]) == ("a parrot", 3)
    stored = tab.page.evaluate("({ ...localStorage })")
    assert [name for name in records if stored[name] != records[name]] == ["layerswarm.v1.chat.a"]


def test_what_a_full_storage_refuses_is_saved_once_there_is_room(visit):
    tab = visit()
    tab.exchange("Old", "x" * 2000)
    tab.button("New chat").click()
    tab.page.evaluate("""for (let size = 1 << 23; size; size >>= 1) {
        try { localStorage.setItem(size, "x".repeat(size)); } catch {} }""")
    tab.exchange("New", "Precious")
    expect(tab("#notices")).to_contain_text("Not saved")
    tab.button("Delete Old").click()
    expect(tab("#notices")).to_be_empty()
    tab.page.reload()
    expect(tab.answers).to_have_text("Precious")


def test_with_blocked_storage_the_chat_works_warns_and_can_be_exported(visit):
    block = "Object.defineProperty(window, name, { get() { throw new DOMException('', 'SecurityError'); } });"
    tab = visit(has_key=False, first=f"for (const name of ['localStorage', 'sessionStorage']) {block}")
    tab("#key").fill(KEY)
    tab.button("Use it").click()
    tab.wait_for_the_swarm()
    tab.exchange("Hi", "Precious")
    with tab.page.expect_download() as download:
        tab("#notices").get_by_text("Export", exact=True).click()
    assert "Precious" in download.value.path().read_text()
    with tab.page.expect_event("dialog") as question:
        tab.page.close(run_before_unload=True)
    question.value.accept()


def test_two_tabs_follow_each_other_and_keep_both_results_of_a_clash(visit):
    one = visit()
    one.exchange("Shared", "A")
    other = visit(one.page.url)
    one.prompt.fill("Typing")
    expect(other.prompt).to_have_value("Typing")
    one.send("From one")
    expect(other.questions).to_have_text(["Shared", "From one"])
    other.exchange("From the other", "C")
    one.finish("B")
    for tab, answers in ((one, ["A", "B"]), (other, ["A", "", "C"])):
        tab.page.reload()
        expect(tab.answers).to_have_text(answers)
        expect(tab.titles).to_have_count(2)
    one.button("Delete Shared").click()
    other.button("Undo").click()
    expect(other.answers).to_have_text(["A", "", "C"])
    expect(one.titles).to_have_count(2)


def test_on_a_narrow_phone_nothing_scrolls_sideways_and_stop_stays_in_reach(visit):
    tab = visit(screen=PHONE)
    tab.send("unbroken" * 30)
    tab.feed(delta(content=RICH * 3))
    expect(tab("table")).to_have_count(3)
    tab.prompt.fill("A long draft.\n" * 40)
    for height in (300, 568):  # with and without a keyboard
        tab.page.set_viewport_size({"width": 320, "height": height})
        expect(tab.button("Stop")).to_be_in_viewport(ratio=1)
        expect(tab(".activity")).to_be_in_viewport()
    tab.button("Stop").tap()
    tab.prompt.fill("")
    tab.picture("phone")
    assert not tab.too_wide()
    openers = {"chats": ".icon-menu", "swarm": "header .summary", "settings": ".icon-settings"}
    for panel, opener in openers.items():
        expect(tab(f"#{panel}")).to_be_hidden()
        tab(opener).tap()
        expect(tab(f"#{panel}")).to_be_in_viewport(ratio=0.99)
        tab.picture(f"phone-{panel}")
        assert not tab.too_wide()
        tab.page.keyboard.press("Escape")


def test_a_wrong_key_is_called_wrong_beside_the_field(visit):
    tab = visit(has_key=False)
    expect(tab("#key")).to_be_focused()
    expect(tab("#key-problem")).to_be_hidden()
    for wrong in ("barley", f"{KEY}é"):
        tab.page.keyboard.type(f"{wrong}\n")
        expect(tab("#key")).to_have_accessible_description("That key is wrong.")
    tab.picture("key")
    tab.page.get_by_label("Remember").check()
    tab("#key").fill(KEY)
    tab.page.keyboard.press("Enter")
    expect(tab("#key-form")).to_be_hidden()
    visit(has_key=False).wait_for_the_swarm()


def test_the_gateway_takes_every_setting_continues_a_cut_answer_and_refuses_too_long_a_chat(visit):
    tab = visit(is_scripted=False)
    tab.button("Settings").click()
    given = {"temperature": 0, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.01, "seed": 7}
    given["max_tokens"] = 8
    for name, value in (given | {"system": "Be brief."}).items():
        tab(f"#settings [name={name}]").fill(str(value))
    tab.page.get_by_label("Let the model think").uncheck()
    tab.picture("settings")
    tab.button("Save").click()
    tab.page.reload()
    tab.wait_for_the_swarm()
    tab.send("Hi")
    expect(tab(".ending.limit")).to_be_visible()
    expect(tab.answers).to_have_text("<b>ok <b")
    assert tab.last_request.items() >= (given | {"reasoning_effort": "none"}).items()
    assert tab.last_messages == [("system", "Be brief."), ("user", "Hi")]
    tab.button("Continue").click()
    expect(tab.answers).to_have_text("<b>ok <b>ok <b>o")
    expect(tab(".ending.limit")).to_be_visible()
    tab.send("word " * (CONTEXT // 5))
    expect(tab(".ending.too-long")).to_contain_text("Shorten a message")


def test_a_503_for_layers_that_a_hidden_page_did_not_know_to_be_missing_is_waited_out(visit, gateway):
    tab = visit(is_scripted=False)
    tab.page.evaluate("Object.defineProperty(document, 'hidden', { value: true })")
    view = gateway.get("/swarm", Authorization=f"Bearer {KEY}")[1]
    view["models"][0]["missing"] = [[0, 3]]
    view["models"][0]["nodes"][0]["own_values"] = True
    view |= {"chat_models": ["adapted"], "bases": {"adapted": "a parrot"}}

    def refuse(route):
        tab.page.route("**/swarm", lambda asked: asked.fulfill(json=view))
        route.fulfill(status=503, json={"error": {"message": "No route.", "code": "no_route"}})

    tab.page.route("**/completions", refuse, times=1)
    tab.send("Hi")
    expect(tab(".activity")).to_have_text("Waiting for layers 0:3…")
    expect(tab("#model")).to_have_value("adapted")
    expect(tab("#models")).to_contain_text("the file's own values")
    view["models"][0]["missing"] = []
    expect(tab.answers).to_contain_text("<b>ok")
    assert tab.page.evaluate("requests.length") == 2


def test_a_failover_is_noted_outside_the_text_and_shows_in_the_route_and_the_card(visit, swarm):
    tab = visit(is_scripted=False)
    expect(tab(".model h3")).to_have_text(MARKUP)
    tab.send(MARKUP)
    expect(tab(".activity")).to_contain_text("tokens/s")
    expect(tab("#route li")).to_have_text([re.compile("0:3.*there"), re.compile("3:6.*there")])
    last_hop = tab("#route code").last.inner_text()
    next(node for node in swarm.nodes if node.peer_id.startswith(last_hop)).kill()
    expect(tab(".failover")).to_contain_text(f"{last_hop} (layers 3:6) dropped out")
    expect(tab("#route .new")).to_contain_text("3:6")
    length = len(tab.answers.inner_text())
    wait_until(lambda: len(tab.answers.inner_text()) > length)
    tab.page.keyboard.press("Escape")
    expect(tab(".node.gone")).to_contain_text(last_hop)
    tab.picture("failover")
    assert ("<b>ok " * CONTEXT).startswith(tab.answers.inner_text())
    assert tab("img, b").count() == 0


def test_the_chat_waits_for_missing_layers_and_the_cards_command_brings_them(
    visit, swarm, gateway, until_the_last_test
):
    tab = visit(is_scripted=False)
    expect(tab(".verdict.good")).to_contain_text("All 6 layers are served")
    tab(".model h3").select_text()
    swarm.nodes[0].kill()
    expect(tab(".verdict.bad")).to_contain_text("Missing layers 0:3")
    assert tab.page.evaluate("getSelection().toString().trim()") == MARKUP
    expect(tab(".coverage > span")).to_have_count(1)
    expect(tab("#notices")).to_contain_text("The chat waits for layers 0:3")
    tab.send("Hi")
    expect(tab(".activity")).to_have_text("Waiting for layers 0:3…")
    tab.picture("missing")
    (afar,) = gateway.get("/swarm", Authorization=f"Bearer {KEY}", Forwarded="for=192.0.2.1")[1]["models"]
    assert (afar["command"].endswith("--secret-file 'our friends.key'"), "/" in afar["command"]) == (True, False)
    tab(".remedy pre").click()
    tab.page.keyboard.press("ControlOrMeta+C")
    command = wait_until(lambda: "--layers 0:3" in tab.clipboard and tab.clipboard)
    assert command.strip() == tab(".remedy code").text_content()
    program, *arguments = shlex.split(command)
    assert (program, "127.0.0.1:0" in arguments) == ("layerswarm", True)
    node = until_the_last_test.enter_context(subprocess.Popen([*COMMAND, *arguments]))
    until_the_last_test.callback(node.kill)
    expect(tab.answers).to_contain_text("<b>ok <b>ok")
    expect(tab("#notices")).to_be_empty()


def test_the_card_is_not_green_while_the_gateway_is_frozen_or_dead(visit, swarm, model, secret_file):
    with gateway_for(swarm, model, options=["--secret-file", secret_file]) as own:
        tab = visit(own.url, is_scripted=False)
        tab.page.clock.install()
        process = psutil.Process(own.process.pid)
        process.suspend()
        try:
            tab.send("Hi")
            wait_until(lambda: tab.page.clock.run_for(1000) or tab(".model.stale").count())
            expect(tab(".verdict")).to_contain_text("Unknown now")
            expect(tab(".activity")).to_have_text("Waiting for the gateway…")
            tab.picture("frozen")
        finally:
            process.resume()
        expect(tab(".verdict.good")).to_be_visible()
        expect(tab.answers).to_contain_text("<b>ok")
        process.kill()
        expect(tab(".ending.failed")).to_contain_text("The gateway stopped in the middle")
        expect(tab("#summary")).to_have_text("No answer")
        expect(tab(".good, [data-tone=good]")).to_have_count(0)
        tab.button("Retry").click()
        expect(tab(".ending.failed")).to_contain_text("The gateway does not answer.")
