"""`create`, `join`, `invite` and `leave`, and the commands that then need no flags."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from layerswarm.client import LocalError, Swarm
from layerswarm.model.cache import list_cached, packed_folder
from layerswarm.protocol.identity.invite import Invite, format_invite, parse_invite
from layerswarm.protocol.identity.nickname import format_node
from layerswarm.protocol.messages import Fingerprint
from layerswarm.protocol.transport.address import Address
from support import checkpoints
from support.friends import Friend
from support.swarms import COMMAND, call_command, error_of, free_port, wait_until

NODE = ["--listen", "127.0.0.1:0", "--layers", "0:6", "--threads", "1"]
ASK = ["chat", "Hello", "--temperature", "0", "--show-route"]


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return checkpoints.parrot(tmp_path_factory.mktemp("models") / "parrot", ":Hi!<end>")


@pytest.fixture
def friends(tmp_path):
    with Friend(tmp_path / "ann") as ann, Friend(tmp_path / "bob") as bob, Friend(tmp_path / "cleo") as cleo:
        yield ann, bob, cleo


def absent_swarm(key=1, weights="b"):
    """Return an invite whose one member is down."""
    address = Address("127.0.0.1", free_port(), "c" * 64)
    return Invite(bytes([key] * 16), "a/b", Fingerprint("a" * 64, weights * 64), "", "a/b", (address,))


@pytest.mark.slow
def test_friends_go_on_without_the_creator_come_back_after_a_restart_and_shut_one_out(friends, parrot):
    ann, bob, cleo = friends
    first_ready = ann.serve("create", parrot, *NODE, "--nickname", "Ann")
    first_invite = ann.invite
    assert ann.call("invite").stdout == f"{first_invite}\n"
    assert (
        cleo.call("join", f"“{first_invite[:99]}", f"{first_invite[99:]}”.", "--no-serve", "--model", parrot).stdout
        == ""
    )
    answer = cleo.call(*ASK)
    assert answer.stdout == "Hi!\n"
    assert "Ann [" in answer.stderr
    served = cleo.nodes()["Ann"]["tokens_served"]
    assert served > 0
    assert "runs here already" in error_of(ann.call("create", parrot))

    bob.serve("join", first_invite, *NODE, "--nickname", "Bob", "--model", parrot)
    assert set(cleo.nodes()) == {"Ann", "Bob"}
    assert ann.stop() == ""
    with Swarm(home=cleo.home) as swarm, swarm.chat([{"role": "user", "content": "Hello"}], temperature=0) as stream:
        assert "".join(token.text for token in stream) == "Hi!"
        assert [hop.nickname for hop in stream.route] == ["Bob"]
    assert bob.call("doctor").returncode == 0

    assert ann.serve("create", parrot) == first_ready  # with the id, the port and the layers of before
    assert parse_invite(ann.invite).secret == parse_invite(first_invite).secret
    wait_until(lambda: "Ann" in cleo.nodes(), pause_s=0.2)
    assert cleo.nodes()["Ann"]["tokens_served"] == served

    layers = {path: path.stat().st_mtime_ns for path in ann.home.rglob("*.packed")}
    old_node = ann.node
    ann.serve("create", "--new-secret")
    assert old_node.wait(60) == 0
    assert layers
    assert {path: path.stat().st_mtime_ns for path in layers} == layers
    assert bob.call("join", ann.invite, "--no-serve").returncode == 0
    assert bob.wait() == ""
    assert bob.call(*ASK).stdout == "Hi!\n"
    assert "new invite" in error_of(cleo.call(*ASK))

    assert ann.call("leave").returncode == 0
    assert ann.wait() == ""
    assert "No swarm is saved" in error_of(ann.call("invite"))
    assert first_invite[20:40] not in ann.log + bob.log
    assert ann.invite[20:40] not in ann.log + bob.log


@pytest.mark.slow
def test_an_invite_can_come_from_standard_input(friends):
    ann = friends[0]
    word = format_invite(absent_swarm())
    command = [*COMMAND, "join", "-", "--no-serve", "--verbose", "--home", ann.home]
    result = subprocess.run(command, input=f"> {word[:70]}\r\n> {word[70:]}.\r\n", capture_output=True, text=True)
    assert (result.returncode, ann.saved.invite) == (0, parse_invite(word))
    assert "No member of the swarm answers" in result.stderr
    assert word[20:40] not in result.stderr


@pytest.mark.slow
def test_a_member_is_told_how_friends_close_a_gap(friends, parrot):
    ann = friends[0]
    ann.serve("create", parrot, "--listen", "127.0.0.1:0", "--layers", "0:3", "--threads", "1")
    error = error_of(ann.call("chat", "Hello", "--wait", "0"))
    assert "layers 3:6" in error
    assert "`layerswarm join`" in error
    assert "--secret-file" not in error


def test_joining_another_swarm_keeps_the_first_and_the_machines_options(friends):
    ann = friends[0]
    first = absent_swarm()
    ann.call("join", format_invite(first), "--no-serve", "--memory", "1GB", "--layers", "0:2", "--nickname", "Ann")
    ann.call("join", format_invite(first), "--no-serve", "--memory", "2GB")
    assert {"memory": "2GB", "layers": "0:2", "nickname": "Ann"}.items() <= ann.saved.node_options.items()

    assert "replaces" in ann.call("join", format_invite(absent_swarm(2, "d")), "--no-serve").stderr
    assert (ann.saved.node_options["memory"], "layers" in ann.saved.node_options) == ("2GB", False)
    assert parse_invite(ann.call("invite", "--earlier").stdout) == first
    ann.call("join", "--no-serve", "--forget-options")
    assert "memory" not in ann.saved.node_options
    ann.call("leave", "--all")
    assert not list(ann.home.rglob("*swarm*/*.json")) + list(ann.home.glob("*.json"))


def test_a_command_that_fails_leaves_the_saved_swarm_as_it_was(friends, parrot):
    ann = friends[0]
    ann.call("join", format_invite(absent_swarm()), "--no-serve")
    before = ann.saved
    other = format_invite(absent_swarm(2))
    assert "truncated" in error_of(ann.call("join", other[:-9]))
    assert "No member of the swarm answers" in error_of(ann.call("join", other, *NODE))
    assert "another model" in error_of(ann.call("join", other, "--no-serve", "--model", parrot))
    assert "up to 32" in error_of(ann.call("join", other, "--no-serve", "--nickname", "n" * 33))
    assert "control characters" in error_of(ann.call("create", parrot, *NODE, "--nickname", "\x1b[2J"))
    assert "--memory" in error_of(ann.call("create", parrot, *NODE, "--memory", "10MB"))
    assert ann.saved == before


def test_a_member_who_passes_the_invite_on_is_told_how_far_it_reaches(friends):
    ann = friends[0]
    invite = absent_swarm()
    ann.call("join", format_invite(invite), "--no-serve")
    result = ann.call("invite")
    assert parse_invite(result.stdout) == invite
    assert "only on this machine" in result.stderr


def test_without_the_engine_nothing_takes_the_saved_swarms_place(friends, parrot, monkeypatch):
    ann = friends[0]
    ann.call("join", format_invite(absent_swarm()), "--no-serve")
    before = ann.saved
    monkeypatch.setitem(sys.modules, "numba", None)
    assert "[cpu] extra" in error_of(ann.call("create", parrot, *NODE, "--memory", "10MB"))
    assert "--no-serve" in error_of(ann.call("join", format_invite(absent_swarm(2))))
    assert ann.saved == before


def test_the_cache_commands_find_the_folder_that_the_saved_swarms_node_was_given(friends, tmp_path):
    ann = friends[0]
    disk = (tmp_path / "big disk").resolve()
    packed_folder(disk, "a/b", absent_swarm().fingerprint, "int4")
    ann.call("join", format_invite(absent_swarm()), "--no-serve", "--cache", disk)
    assert "a/b" in ann.call("cache", "list").stdout
    assert "a/b" not in ann.call("cache", "list", "--cache", tmp_path).stdout
    assert ann.call("cache", "remove", "a/b").returncode == 0
    assert list_cached(disk) == []
    assert f"--cache '{disk}'" in ann.call("leave").stderr


@pytest.mark.parametrize("command", [[], ["create"], ["leave"], ["status", "--join"], ["node", "--threads"]])
def test_an_invite_in_the_wrong_place_is_not_repeated(command):
    word = format_invite(absent_swarm())
    result = call_command(*command, word)
    assert result.returncode != 0
    assert word[20:40] not in result.stderr + result.stdout


def test_the_saved_swarm_applies_only_without_an_address_and_a_secret(friends, threaded, tiny, tmp_path):
    ann = friends[0]
    address = threaded.start((0, 6))
    invite = replace(absent_swarm(), addresses=(Address.parse(address),))
    assert "does not take this swarm's secret" in error_of(ann.call("join", format_invite(invite), "--no-serve"))
    ann.call("join", format_invite(absent_swarm()), "--no-serve")
    assert "No member" in error_of(ann.call("status"))
    assert json.loads(ann.call("status", "--json", "--join", address).stdout)["models"][0]["name"] == "tiny"
    call_command("secret", tmp_path / "key")
    assert "No swarm to join" in error_of(ann.call("status", "--secret-file", tmp_path / "key"))
    with pytest.raises(LocalError, match="Name a model"):
        Swarm(join=address, home=ann.home)


@pytest.mark.parametrize(
    ("nickname", "shown"),
    [("", ""), ("Zoë 李", "Zoë 李"), ("a\x1b[2J\nb\u202e", "a?[2J b?"), ("n" * 512, "n" * 32)],
    ids=range(4),
)
def test_a_peers_nickname_is_short_plain_text_beside_its_id(nickname, shown):
    assert format_node("ab" * 32, nickname) == (f"{shown} [abababab]" if shown else "abababab")
