"""Real nodes on several hosts, in network namespaces that the tests make."""

import json
import sys
from pathlib import Path

import pytest

from support import checkpoints
from support.network import forwarder
from support.network.namespaces import own_network
from support.swarms import wait_until

pytestmark = pytest.mark.slow

SUPPORT = Path(checkpoints.__file__).parent
RECORDING_NODE = """
import sys
from layerswarm.cli.__main__ import main
from layerswarm.protocol.transport.circuit import Circuit

recording, take_piece = open(sys.argv.pop(1), "wb", 0), Circuit.take_piece
Circuit.take_piece = lambda self, piece: (recording.write(piece.content), take_piece(self, piece))
main()
"""


@pytest.fixture
def network(tmp_path):
    with own_network(tmp_path) as made:
        yield made


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return checkpoints.parrot(tmp_path_factory.mktemp("parrot"), ":Hi!<end>")


def ask(host, model, *options):
    return host.layerswarm("chat", "A marker in a prompt", "--model", model, "--temperature", 0, *options)


def test_two_hosts_form_a_swarm_by_mdns_alone_and_a_private_one_beside_them_stays_apart(network, parrot, tmp_path):
    one, two, three = (network.add_host(f"192.168.7.{number}") for number in (1, 2, 3))
    three.layerswarm("secret", tmp_path / "key").finish()
    nodes = [one.node(parrot, "--layers", "0:3"), two.node(parrot, "--layers", "3:6")]
    private = three.node(parrot, "--layers", "0:6", "--secret-file", tmp_path / "key")
    for node in (*nodes, private):
        node.wait_until_ready()
    wait_until(lambda: all("Peers can dial this node" in node.log for node in nodes))
    assert "Machines on this network join with: layerswarm node" in nodes[0].log
    assert ask(three, parrot).finish() == "Hi!\n"
    for options, expected in (([], [[0, 3], [3, 6]]), (["--secret-file", tmp_path / "key"], [[0, 6]])):
        (model,) = json.loads(one.layerswarm("status", "--json", *options).finish())["models"]
        assert [node["layers"] for node in model["nodes"]] == expected
    assert "ok    reachability: the node on port 7447 can be dialled" in two.layerswarm("doctor").finish()


def test_a_node_says_that_its_link_was_pulled_and_prints_its_invitation_only_once(network):
    one, two = (network.add_host(f"192.168.7.{number}") for number in (1, 2))
    node = one.node("--no-port-map").wait_until_ready()
    two.node("--no-port-map").wait_until_ready()
    wait_until(lambda: "Peers can dial this node" in node.log)
    one.ip("link set eth0 down")
    wait_until(lambda: "This machine is on no network" in node.log)
    one.ip("link set eth0 up")
    wait_until(lambda: node.log.count("Peers can dial this node at 192.168.7.1") == 2)
    assert node.log.count("join with") == 1


def test_three_homes_with_one_forwarded_port_serve_a_client_in_each_and_the_relay_reads_nothing(
    network, parrot, tmp_path
):
    """Each node listens on an address that has no route from outside, and dials out from one that has."""
    homes = [network.add_host(f"11.0.0.{number}") for number in (1, 2, 3)]
    for number, home in enumerate(homes):
        home.ip(f"address add 192.168.{number}.2/32 dev lo")
        home.ip("route add blackhole 192.168.0.0/16")
    inside = [f"192.168.{number}.2:7447" for number in range(3)]
    homes[0].start(sys.executable, forwarder.__file__, "11.0.0.1", "192.168.0.2", 7447).wait_until_ready()
    relay = homes[0].start(
        *(sys.executable, "-P", "-c", RECORDING_NODE, tmp_path / "recording", "node", parrot, "--exit-with-stdin"),
        *("--layers", "0:2", "--listen", inside[0], "--announce", "11.0.0.1:7447"),
    )
    assert "untested" in relay.wait_until_ready().log
    others = [
        homes[number].node(parrot, "--layers", layers, "--listen", inside[number], "--join", "11.0.0.1:7447")
        for number, layers in ((1, "2:4"), (2, "4:6"))
    ]
    for number, node in enumerate(others, 1):
        log = node.wait_until_ready().log
        assert all(words in log for words in (inside[number], "Using a relay", "--announce", "--join 11.0.0.1:7447"))
    chats = [ask(home, parrot, "--join", at) for home, at in zip(homes, [*inside[:2], "11.0.0.1:7447"], strict=True)]
    assert [chat.finish() for chat in chats] == ["Hi!\n"] * 3

    recording = (tmp_path / "recording").read_bytes()
    prompt_ids = bytes(checkpoints.byte_tokenizer().encode("marker").ids)
    assert len(recording) > 3 * 30 * 96 * 2  # the activations from the second hop to the third are in it
    assert not [word for word in (prompt_ids, b"activations", b"session", b"results") if word in recording]


def test_a_node_gets_a_port_from_its_router_prints_the_line_for_friends_and_gives_the_port_back(network):
    router = network.add_host("192.168.7.1").start(sys.executable, SUPPORT / "router.py", "192.168.7.1")
    router.wait_until_ready()
    host = network.add_host("192.168.7.2")
    declining = host.node("--no-port-map", "--no-mdns", "--listen", "0.0.0.0:7000").wait_until_ready()
    assert (router.output, "--join 192.168.7.2:7000" in declining.log) == ("ready\n", True)
    node = host.node("--no-mdns").wait_until_ready()
    assert "Friends join with: layerswarm node --join 11.0.0.1:7447\nThis swarm is open" in node.log
    assert router.output.endswith("{7447: '192.168.7.2:7447'}\n")
    node.popen.terminate()
    node.finish()
    assert router.output.endswith("{}\n")
