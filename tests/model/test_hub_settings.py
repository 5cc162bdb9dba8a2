"""Proxies, certificates, tokens and folders that stand between this machine and a hub on loopback."""

import os
import socket
import sys
import threading

import huggingface_hub as hf
import pytest

from layerswarm.common.errors import LocalError
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.sources.download import fetch_bytes
from layerswarm.model.tokenizer import Tokenizer
from support.hub import NAME, Hub
from support.network.socks import SocksProxy
from support.swarms import error_of, run_command

PLAN = ["plan", NAME, "--machine", "memory=16GB,bandwidth=50GB/s"]


@pytest.fixture
def hub(tiny, tmp_path):
    with Hub(tiny) as server, server.in_this_process(tmp_path / "hf"):
        yield server


@pytest.fixture
def dead():
    """An address of our own that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def assert_named_unless_cached(tmp_path, monkeypatch, spoil, message):
    fingerprint = open_checkpoint(NAME, tmp_path).weights()[0]
    spoil()
    hf.close_session()
    for offline in (True, False):
        monkeypatch.setattr(hf.constants, "HF_HUB_OFFLINE", offline)
        checkpoint = open_checkpoint(NAME, tmp_path)
        assert checkpoint.weights()[0] == fingerprint
        assert Tokenizer(checkpoint).template.exists
    with pytest.raises(LocalError, match=message) as caught:
        open_checkpoint("friends/other", tmp_path)
    assert "secret" not in str(caught.value)
    stop = threading.Event()
    stop.wait = lambda _: False
    with pytest.raises(LocalError, match=message):
        fetch_bytes(checkpoint.weights()[1][0], stop, 0, 8)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ALL_PROXY", "socks5://me:secret@{dead}"),
        ("all_proxy", "socks://{dead}/"),
        ("HTTP_PROXY", "{dead}"),
        ("HTTP_PROXY", "http://me:secret@{dead}x"),
        ("https_proxy", "http://{dead}x"),
        ("HTTPS_PROXY", "ftp://{dead}"),
        ("SSL_CERT_FILE", "{folder}/nowhere.pem"),
        ("SSL_CERT_FILE", "{folder}"),
        ("SSL_CERT_FILE", __file__),
        ("HF_TOKEN", "hf_secret\u2026"),
        ("HF_TOKEN", "hf_secret\x16"),
        ("HF_TOKEN", "hf_secret\udce9"),
    ],
    ids=lambda value: ascii(os.path.basename(value)),
)
def test_a_broken_setting_is_named_and_a_cached_model_works_despite_it(hub, dead, tmp_path, monkeypatch, name, value):
    def spoil():
        monkeypatch.setenv(name, value.format(dead=dead, folder=tmp_path))

    assert_named_unless_cached(tmp_path, monkeypatch, spoil, f"(?i){name}")


@pytest.mark.parametrize("content", [None, "hf_secret".encode("utf-16"), "hf_secret".encode("utf-8-sig")], ids=repr)
def test_a_token_file_that_cannot_be_read_is_named(hub, tmp_path, monkeypatch, content):
    path = tmp_path / "hf" / "token"
    spoil = path.mkdir if content is None else lambda: path.write_bytes(content)
    assert_named_unless_cached(tmp_path, monkeypatch, spoil, r"token in .*hf.token")


def test_a_socks_proxy_without_its_package_is_named(hub, dead, tmp_path, monkeypatch):
    def spoil():
        monkeypatch.setenv("ALL_PROXY", f"socks5://{dead}")
        monkeypatch.setitem(sys.modules, "socksio", None)

    assert_named_unless_cached(tmp_path, monkeypatch, spoil, "(?i)ALL_PROXY .* pip install socksio")


@pytest.mark.parametrize("scheme", ["socks5", "socks5h"])
def test_a_socks_proxy_is_used(hub, tiny, tmp_path, monkeypatch, scheme):
    with SocksProxy(hub.server_address) as proxy:
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{proxy.server_address[1]}")
        assert open_checkpoint(NAME, tmp_path).weights()[0] == open_checkpoint(tiny, tmp_path).weights()[0]
    assert proxy.connections == len(hub.requests)


@pytest.mark.parametrize("endpoint", ["", "{dead}", "http://{dead}", "http://{dead}/{{x}}", "ftp://{dead}"])
def test_an_endpoint_that_is_no_hub_is_named(hub, dead, tmp_path, monkeypatch, endpoint):
    def spoil():
        monkeypatch.setenv("HF_ENDPOINT", endpoint.format(dead=dead))
        monkeypatch.setattr(hf.constants, "ENDPOINT", endpoint.format(dead=dead))

    assert_named_unless_cached(tmp_path, monkeypatch, spoil, "HF_ENDPOINT")


@pytest.mark.slow
def test_settings_that_break_the_librarys_import_do_not_break_a_command(hub, dead, tmp_path):
    env = hub.environment(tmp_path / "hf")
    broken = env | {"HF_ENDPOINT": f"http://{dead}x"}
    assert "HF_ENDPOINT" in error_of(run_command(*PLAN, env=broken))
    result = run_command(*PLAN, env=env | {"HF_HUB_ETAG_TIMEOUT": "1.5", "HF_HUB_DOWNLOAD_TIMEOUT": "60s"})
    assert result.returncode == 0
    assert "HF_HUB_DOWNLOAD_TIMEOUT is ignored: '60s'" in result.stderr
    assert run_command(*PLAN, env=broken).stdout == result.stdout


@pytest.mark.parametrize("name", ["HF_HOME", "HF_HUB_CACHE"])
@pytest.mark.parametrize("place", ["file", "x" * 300], ids=len)
def test_a_hugging_face_cache_that_cannot_be_written_is_named(hub, tmp_path, monkeypatch, name, place):
    (tmp_path / "file").touch()
    monkeypatch.setenv(name, str(tmp_path / place))
    monkeypatch.setattr(hf.constants, "HF_HUB_CACHE", str(tmp_path / place))
    with pytest.raises(LocalError, match=f"Set {name} to a folder"):
        open_checkpoint(NAME, tmp_path)


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"../../x"])
def test_a_damaged_note_of_the_branchs_commit_is_replaced(hub, tmp_path, content):
    expected = open_checkpoint(NAME, tmp_path).config_key
    (ref,) = tmp_path.glob("hf/hub/*/refs/main")
    ref.write_bytes(content)
    assert open_checkpoint(NAME, tmp_path).config_key == expected
    assert ref.read_text() == hub.commit
