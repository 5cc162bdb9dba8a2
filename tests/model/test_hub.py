"""A hub on loopback that is busy, failing or particular about tokens, asked from this process."""

import itertools
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import huggingface_hub as hf
import pytest

from layerswarm.common.errors import LocalError
from layerswarm.common.stopping import StoppedError
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.sources.download import fetch_bytes
from layerswarm.model.sources.source import MissingWeightsError
from layerswarm.model.tokenizer import Tokenizer
from support import checkpoints
from support.hub import COMMIT, NAME, Hub
from support.swarms import wait_until

WEIGHTS = r"/resolve/.*\.safetensors$"
HOUR = {"Retry-After": "3600"}
EXTRA_FILES = {
    "chat_template.jinja": "plain",
    "chat_template.json": "{}",
    "additional_chat_templates/tool_use.jinja": "with tools",
    "additional_chat_templates/rag.jinja": "with documents",
    "special_tokens_map.json": '{"bos_token": "<end>"}',
    "added_tokens.json": "{}",
}


class Stopwatch(threading.Event):
    """A stop that is never set. It adds up the waits on it, which take no time."""

    waited_s = 0

    def wait(self, timeout=None):
        self.waited_s += timeout
        return False


@pytest.fixture
def hub(tiny, tmp_path):
    with Hub(checkpoints.copy_of(tiny, tmp_path / "repository")) as server, server.in_this_process(tmp_path / "hf"):
        yield server


@pytest.fixture
def cdn(hub):
    with Hub(hub.folder) as hub.cdn:
        yield hub.cdn


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("layerswarm.model.sources.backoff.FIRST_PAUSE_S", 0)


def first_file(cache):
    return open_checkpoint(NAME, cache).weights()[1][0]


def read_ranges(hub, file, count):
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda at: fetch_bytes(file, Stopwatch(), 100 * at, 100 * at + 100), range(count))
        assert b"".join(parts) == (hub.folder / file.name).read_bytes()[: 100 * count]


def add_extra_files(hub):
    for name, text in EXTRA_FILES.items():
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (hub.folder / name).write_text(text)


def test_a_file_is_resolved_once_for_all_ranges_and_the_cdn_never_sees_the_token(hub, cdn, cache, monkeypatch):
    hub.token = "hf_secret"
    monkeypatch.setenv("HF_TOKEN", hub.token)
    file = first_file(cache)
    read_ranges(hub, file, 12)
    assert hub.count(f"/resolve/.*/{file.name}") == 1
    assert cdn.count("^GET") == 12
    assert not any("Authorization" in headers for _, _, headers in cdn.requests)


@pytest.mark.parametrize("status", [400, 401, 403, 404, 410])
def test_an_expired_link_is_renewed_once_for_all_threads(hub, cdn, cache, status):
    file = first_file(cache)
    read_ranges(hub, file, 1)
    hub.requests.clear()
    cdn.signature += 1
    cdn.expired_status = status
    read_ranges(hub, file, 12)
    assert [(method, "Range" in headers) for method, _, headers in hub.requests] == [("HEAD", False)]


def test_a_link_that_expires_on_the_way_is_not_fatal(hub, cdn, cache):
    file = first_file(cache)
    cdn.fail("^GET", 403, times=3)
    read_ranges(hub, file, 1)


def test_a_cdn_that_refuses_every_link_is_blamed_and_not_the_token(hub, cdn, cache):
    file = first_file(cache)
    cdn.fail("^GET", 403)
    with pytest.raises(LocalError, match=r"its download server 127\.0\.0\.1 answered HTTP 403\. Check the network"):
        read_ranges(hub, file, 1)


def test_a_mirror_that_redirects_only_downloads_is_asked_once_too(hub, cache):
    with Hub(hub.folder) as storage:
        hub.redirect_to = storage.url
        file = first_file(cache)
        read_ranges(hub, file, 1)
        read_ranges(hub, file, 8)
    assert hub.count(f"^GET .*{WEIGHTS}") == 1


@pytest.mark.parametrize(
    ("status", "headers", "wait_s"),
    [
        (429, {"Retry-After": "40"}, 40),
        (503, {"Retry-After": "41"}, 41),
        (429, {"Retry-After": lambda: formatdate(time.time() + 90, usegmt=True)}, 90),
        (429, {"RateLimit": '"resolvers";r=0;t=217'}, 217),
        (429, {"RateLimit": '"api";r=9;t=280, "resolvers";t=70;r=0', "Retry-After": "3"}, 70),
    ],
)
def test_a_range_waits_as_long_as_the_hub_asks_and_says_so(hub, cache, caplog, status, headers, wait_s):
    file = first_file(cache)
    stop = Stopwatch()
    headers = {name: value() if callable(value) else value for name, value in headers.items()}
    hub.fail(f"^GET .*{WEIGHTS}", status, headers, times=1)
    assert fetch_bytes(file, stop, 0, 8) == (hub.folder / file.name).read_bytes()[:8]
    assert stop.waited_s == pytest.approx(wait_s, rel=0.2)
    assert "Waiting for the hub, for at most 10 minutes" in caplog.text


@pytest.mark.parametrize("value", ["soon", "-5", "nan", "inf", "9" * 400, "Mon, 99 Jan 99999 00:00:00 GMT"])
def test_a_senseless_retry_after_gets_the_usual_pause(hub, cache, value):
    file = first_file(cache)
    stop = Stopwatch()
    hub.fail(f"^GET .*{WEIGHTS}", 429, {"Retry-After": value, "RateLimit": value}, times=1)
    fetch_bytes(file, stop, 0, 8)
    assert stop.waited_s == 0.25


@pytest.mark.parametrize(("asked_s", "waited_s"), [(250, 500), (3600, 0)])
def test_waiting_ends_after_ten_minutes_and_does_not_begin_if_that_is_too_little(hub, cache, asked_s, waited_s):
    file = first_file(cache)
    stop = Stopwatch()
    hub.fail(f"^GET .*{WEIGHTS}", 429, {"Retry-After": str(asked_s)})
    with pytest.raises(LocalError, match=f"rate limit .* asks to wait {asked_s} s"):
        fetch_bytes(file, stop, 0, 8)
    assert stop.waited_s == waited_s


def test_a_limit_on_the_weights_metadata_is_waited_out(hub, tiny, cache):
    stop = Stopwatch()
    hub.fail(f"^HEAD .*{WEIGHTS}", 429, {"RateLimit": '"resolvers";r=0;t=120'}, times=1)
    loader = Loader(open_checkpoint(NAME, cache), "bf16", cache, stop=stop)
    assert loader.fingerprint == open_checkpoint(tiny, cache).weights()[0]
    assert stop.waited_s == 120


@pytest.mark.parametrize("request_line", ["^HEAD .*/config.json", "/tokenizer.json", "/tokenizer_config.json"])
def test_a_limit_on_a_small_file_is_waited_out(hub, cache, request_line):
    from layerswarm.model.sources.backoff import stopped_by

    stop = Stopwatch()
    hub.fail(request_line, 429, {"Retry-After": "33"}, times=2)
    with stopped_by(stop):
        assert Tokenizer(open_checkpoint(NAME, cache)).template.exists
    assert stop.waited_s == 66


def test_a_wait_for_the_hub_can_be_stopped(hub, cache, caplog):
    checkpoint = open_checkpoint(NAME, cache)
    stop = threading.Event()
    hub.fail(WEIGHTS, 429, {"Retry-After": "555"})
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(Loader, checkpoint, "bf16", cache, stop=stop)
        wait_until(lambda: "asks to wait 555 s" in caplog.text or loading.done())
        stop.set()
        assert isinstance(loading.exception(), StoppedError)


def test_a_limit_that_lasts_is_named_and_a_client_is_told_that_it_goes_without_the_hash(hub, cache, caplog):
    checkpoint = open_checkpoint(NAME, cache)
    hub.fail(WEIGHTS, 429, HOUR)
    with pytest.raises(MissingWeightsError, match=r"rate limit is reached \(HTTP 429\), and it asks to wait 3600 s"):
        checkpoint.weights()
    assert "did not give the hashes" in caplog.text


@pytest.mark.parametrize(
    ("file", "status"),
    [
        *itertools.product(["tokenizer_config.json", "00002-of"], [429, 502, 404, 400, 403]),
        *itertools.product(["tokenizer.json", "index.json"], [502, 404]),
    ],
)
def test_a_failure_is_neither_called_a_missing_file_nor_remembered(hub, tiny, cache, no_pauses, file, status):
    hub.fail(f"/resolve/.*{file}", status)
    cause = "lists .* HTTP 404" if status == 404 else f"HTTP {status}"
    with pytest.raises(LocalError, match=cause):
        open_checkpoint(NAME, cache).weights()
    hub.failures.clear()
    checkpoint = open_checkpoint(NAME, cache)
    assert checkpoint.weights()[0] == open_checkpoint(tiny, cache).weights()[0]
    assert Tokenizer(checkpoint).template.exists


def test_a_mirrors_bare_404_is_believed_for_one_run_only(hub, cache):
    hub.fail("/api/|/tokenizer_config.json", 404)
    assert not Tokenizer(open_checkpoint(NAME, cache)).template.exists
    hub.failures.clear()
    hub.fail("/api/", 404)
    assert Tokenizer(open_checkpoint(NAME, cache)).template.exists


def test_a_login_page_is_not_saved_as_a_file(hub, cache, no_pauses):
    hub.fail("^GET .*/tokenizer.json", 200, {"Content-Type": "text/html"})
    with pytest.raises(LocalError, match=r"a web page came in place of tokenizer\.json"):
        open_checkpoint(NAME, cache)


def test_offline_a_file_that_is_not_cached_is_not_called_missing(hub, cache, monkeypatch):
    source = open_checkpoint(NAME, cache).source
    monkeypatch.setattr(hf.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(MissingWeightsError, match=r"not wholly cached.*HF_HUB_OFFLINE"):
        open_checkpoint(NAME, cache).weights()
    source.small_file("tokenizer.json").unlink()
    for notes in (cache, cache / "another"):
        with pytest.raises(LocalError, match=r"not wholly cached.*HF_HUB_OFFLINE"):
            open_checkpoint(NAME, notes)


def test_a_cached_model_does_not_wait_for_a_busy_hub(hub, cache):
    expected = open_checkpoint(NAME, cache).weights()[0]
    hub.fail("", 429, {"Retry-After": "590"})
    hub.requests.clear()
    assert open_checkpoint(NAME, cache).weights()[0] == expected
    assert len(hub.requests) == 1


def test_the_cached_commit_serves_until_a_newer_one_has_arrived_whole(hub, cache):
    open_checkpoint(NAME, cache)
    hub.commit = "d" * 40
    hub.fail("/tokenizer.json", 400)
    assert open_checkpoint(NAME, cache).source.small_file("tokenizer.json").parent.name == COMMIT
    hub.failures.clear()
    assert open_checkpoint(NAME, cache).source.small_file("tokenizer.json").parent.name == hub.commit


@pytest.mark.parametrize("origin", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "file"])
@pytest.mark.parametrize(("status", "code"), [(401, ""), (401, "RepoNotFound"), (401, "GatedRepo"), (403, "")])
def test_a_wrong_token_is_named_with_where_it_came_from(hub, cache, tmp_path, monkeypatch, origin, status, code):
    if origin == "file":
        origin = str(tmp_path / "hf" / "token")
        (tmp_path / "hf").mkdir()
        (tmp_path / "hf" / "token").write_text("hf_wrong\n")
    else:
        monkeypatch.setenv(origin, "hf_wrong")
    hub.fail("", status, {"X-Error-Code": code} if code else {})
    with pytest.raises(LocalError, match=r"does not accept the token|may not read") as caught:
        open_checkpoint(NAME, cache)
    assert origin in str(caught.value)
    assert "hf_wrong" not in str(caught.value)


def test_a_token_that_is_revoked_later_is_named_too(hub, cache, monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN", "hf_old")
    file = first_file(cache)
    hub.token = "hf_new"
    with pytest.raises(LocalError, match="does not accept the token in HF_TOKEN"):
        read_ranges(hub, file, 1)
    with caplog.at_level(logging.WARNING):
        open_checkpoint(NAME, cache)
    assert "does not accept the token in HF_TOKEN" in caplog.text


@pytest.mark.parametrize("has_listing", [True, False])
def test_opening_a_model_fetches_what_an_offline_run_needs(hub, cache, monkeypatch, has_listing):
    add_extra_files(hub)
    if not has_listing:
        hub.fail("/api/", 404)
    open_checkpoint(NAME, cache)
    monkeypatch.setattr(hf.constants, "HF_HUB_OFFLINE", True)
    checkpoint = open_checkpoint(NAME, cache / "another")
    assert Tokenizer(checkpoint).template.text(with_tools=True) == "with tools"
    for name in [name for name in EXTRA_FILES if has_listing or "rag" not in name]:
        assert checkpoint.source.small_file(name).read_text() == EXTRA_FILES[name]


def test_opening_takes_one_request_for_each_file_that_exists_and_later_only_one(hub, cache):
    for expected in (7, 1):  # the commit and the listing, then two configs, the index and the tokenizer's two files
        hub.requests.clear()
        checkpoint = open_checkpoint(NAME, cache)
        Tokenizer(checkpoint)
        assert checkpoint.source.small_file("adapter_config.json") is None
        assert len(hub.requests) == expected


def test_the_hugging_face_library_and_layerswarm_read_each_others_files(hub, cache):
    theirs = hf.hf_hub_download(NAME, "tokenizer.json")
    source = open_checkpoint(NAME, cache).source
    assert str(source.small_file("tokenizer.json")) == theirs
    assert hub.count("^GET .*/tokenizer.json") == 1
    assert hf.hf_hub_download(NAME, "config.json", local_files_only=True) == str(source.small_file("config.json"))
    assert not hf.scan_cache_dir(hf.constants.HF_HUB_CACHE).warnings
