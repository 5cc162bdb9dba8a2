"""What newcomers get wrong, and what they are told."""

import asyncio
import errno
import logging
import secrets
import shutil
import socket
import sys
import threading
from concurrent.futures import Future

import pytest

from layerswarm.cli.console import show_logs
from layerswarm.cli.text import print_answer
from layerswarm.client import JoinError, LocalError, NoRouteError, Swarm
from layerswarm.common.errors import PeerError, SecretError
from layerswarm.dht.refusals import advise_on, list_problems
from layerswarm.engine.weights import loader as loading
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.sources import hub, hub_repository
from layerswarm.protocol.identity.secret import write_new_secret
from layerswarm.protocol.transport.address import Address
from support.swarms import call_command, error_of, free_port


@pytest.mark.slow
def test_a_wrong_port_and_a_wrong_secret_each_get_their_own_advice(local, tiny, tmp_path):
    for name in ("ours", "other"):
        write_new_secret(tmp_path / name)
    address = local.start(None, secret_file=tmp_path / "ours").address
    with pytest.raises(JoinError, match="Check the address and its port"):
        Swarm(tiny, f"127.0.0.1:{free_port()}")
    with pytest.raises(JoinError, match="a copy of the file that the swarm's nodes use"):
        Swarm(tiny, address, secret_file=tmp_path / "other")
    advice = r"`layerswarm status` shows.* --secret-file FILE$"
    with (
        Swarm(tiny, address, secret_file=tmp_path / "ours", wait=0) as swarm,
        pytest.raises(NoRouteError, match=advice),
    ):
        list(swarm.generate("a"))


def test_a_problem_that_several_nodes_share_is_named_once():
    problems = {Address(f"10.0.0.{n}", 1): SecretError("is private") for n in (1, 2, 3)}
    problems[Address("10.0.0.4", 1)] = PeerError("is down")
    assert list_problems(problems) == "10.0.0.1:1 is private (and so for 2 more); 10.0.0.4:1 is down"
    assert "--secret-file" in advise_on(problems)


@pytest.mark.parametrize(("path", "name"), [("gpt2", "gpt2 or OWNER/NAME"), ("friends/tiny", "friends/tiny")])
def test_a_pasted_web_address_gets_the_name_in_it(path, name, tmp_path):
    with pytest.raises(LocalError, match=f"not its web address: {name}$"):
        open_checkpoint(f"https://huggingface.co/{path}/tree/main", tmp_path)


def test_a_name_server_that_never_answers_does_not_outlast_the_hubs_timeout(monkeypatch, tmp_path):
    is_over = threading.Event()

    def look_up(*_, **__):
        is_over.wait()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(hub_repository.hf.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "TIMEOUT_S", 0.1)
    monkeypatch.setattr(hub_repository, "CONNECT_S", 0)
    try:
        with pytest.raises(LocalError, match=r"did not answer within 0\.1 s"):
            open_checkpoint("friends/not-cached", tmp_path)
    finally:
        is_over.set()


def test_a_secret_that_does_not_fit_the_disk_leaves_no_file(monkeypatch, tmp_path):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(secrets, "token_hex", fail)
    with pytest.raises(LocalError, match="Free some space"):
        write_new_secret(tmp_path / "key")
    assert not list(tmp_path.iterdir())


def test_a_disk_too_full_for_the_kernels_is_named_before_they_are_compiled(monkeypatch, tiny, tmp_path):
    loader = loading.Loader(open_checkpoint(tiny, tmp_path), "bf16", tmp_path)
    loader.prepare((1, 2))
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    monkeypatch.setattr(loading, "CACHE_FOLDER", tmp_path / "not" / "there")
    with pytest.raises(LocalError, match="NUMBA_CACHE_DIR"):
        loader.load((1, 2))


@pytest.mark.slow
def test_verbose_may_stand_before_or_after_the_command(local):
    first = local.start(None)
    local.start(None).kill()
    for arguments in (["--verbose", "status"], ["status", "--verbose"]):
        assert "cannot be reached" in call_command(*arguments, "--join", first.address).stderr


def test_a_thread_that_ends_as_the_loop_closes_prints_no_traceback(caplog):
    call_command("cache", "list")  # any command sets up the logs
    loop = asyncio.new_event_loop()
    loop.close()
    work = Future()
    work.add_done_callback(lambda _: loop.call_soon_threadsafe(print))
    work.add_done_callback(lambda _: 1 / 0)
    work.set_result(None)
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]
    caplog.clear()


def test_help_cuts_no_sentence_short():
    assert "...\n" not in call_command("--help").stdout.partition("Commands:")[2]
    assert "[[" not in error_of(result := call_command("chat", "two", "prompts")) + result.stderr


def test_at_a_terminal_a_log_line_does_not_run_into_an_answer(capsys, monkeypatch):
    logger = logging.getLogger("layerswarm")
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    monkeypatch.setattr(logger, "handlers", [])
    level = logger.level
    show_logs(verbose=False)
    for text in ("half a line", "", "a whole one\n"):
        print_answer(text)
        logger.info("news")
    logger.setLevel(level)
    assert capsys.readouterr().err == "\nnews\nnews\nnews\n"
