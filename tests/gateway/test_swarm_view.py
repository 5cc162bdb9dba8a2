"""The command that the page offers for missing layers."""

import shlex
from pathlib import Path
from unittest.mock import Mock

import pytest

from layerswarm.client.discovery.survey import ModelStatus, NodeStatus
from layerswarm.gateway.dashboard import Membership, describe_swarm
from layerswarm.protocol.messages import Description, Fingerprint, Offer

FINGERPRINT = Fingerprint("a" * 64, "b" * 64)
RELAYED = f"relay:{'c' * 64}@relay.example:7447"


def command_for(name, *addresses, stop=4, backend="kernels"):
    offer = Offer(name, FINGERPRINT, 6, 0, stop, "int8", backend, "serving", addresses, 512)
    status = ModelStatus(name, FINGERPRINT, 6, [NodeStatus("d" * 64, offer, Description(offer), 0.001)])
    (model,) = describe_swarm([], [(status, None)])["models"]
    return model["command"]


@pytest.mark.parametrize(
    ("addresses", "joining"),
    [
        (["127.0.0.1:5"], "--listen 127.0.0.1:0 --join 127.0.0.1:5"),
        (["127.0.0.1:5", "192.0.2.1:5", "$(id):5"], "--listen 0.0.0.0:0 --join 192.0.2.1:5"),
        ([RELAYED, "[2001:db8::1]:5"], "--listen 0.0.0.0:0 --join relay.example:7447 --join '[2001:db8::1]:5'"),
    ],
)
def test_the_command_names_addresses_that_a_friend_can_dial(addresses, joining):
    assert command_for("a/b", *addresses) == f"layerswarm node a/b --layers 4:6 --precision int8 {joining}"


def test_a_whole_model_has_no_command_and_a_gguf_keeps_its_own_values():
    assert command_for("a/b", stop=6) == ""
    for name in ("a/b:Q4_K_M", "a/b", "a/b:Q4_K_M+long"):
        assert command_for(name, backend="kernels+gguf") == f"layerswarm node {name} --layers 4:6 --listen 0.0.0.0:0"
    assert "--precision int8" in command_for("a/b:Q4_K_M")


@pytest.mark.parametrize("name", ["a/b; id", "a/b\n", "--home=/a", "../a", "/a/b", "folder"])
def test_a_peers_name_for_a_model_is_left_out_unless_it_can_be_on_the_hub(name):
    assert command_for(name, "192.0.2.1:5") == ""


def test_without_any_node_the_command_repeats_the_gateways_own_options():
    served = Mock(names={"a/b", "a/b@old"}, **{"swarm.spec.layer_count": 6})
    membership = Membership(["192.0.2.1:5"], Path("our key"), ["c/d", "a/b@old"])
    (model,) = describe_swarm([served], [], membership, with_paths=True)["models"]
    expected = "layerswarm node a/b@old --layers 0:6 --listen 0.0.0.0:0 --join 192.0.2.1:5 --secret-file"
    assert shlex.split(model["command"]) == [*expected.split(), str(Path.cwd() / "our key")]


@pytest.mark.parametrize("suffix", ["", "+long"])
def test_a_visitor_sees_only_the_last_part_of_a_models_folder(tmp_path, suffix):
    given = f"{tmp_path}{suffix}"
    served = Mock(names={given}, **{"swarm.spec.layer_count": 6})
    (model,) = describe_swarm([served], [], Membership(models=[given]))["models"]
    assert shlex.split(model["command"])[2] == tmp_path.name + suffix


def test_a_model_with_an_adapter_can_be_chosen_and_has_its_bases_layers():
    base = Mock(**{"swarm.spec.layer_count": 6})
    base.name = "a/b"
    adapted = Mock()
    adapted.name = "mine"
    view = describe_swarm([base], [], adapted={adapted: base})
    assert (view["chat_models"], view["bases"], len(view["models"])) == (["a/b", "mine"], {"mine": "a/b"}, 1)
