"""Loaders and real nodes that fetch their layers from a hub on loopback."""

import hashlib
import json
import re
import shutil

import huggingface_hub as hf
import pytest

from layerswarm.client import Swarm
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.sim_net.processes import LocalSwarm
from support import checkpoints
from support.hub import COMMIT, NAME, Hub
from support.network.threaded import ThreadedSwarm
from support.swarms import call_command, error_of, run_command, some_ids, wait_until

IDS = some_ids(20)


@pytest.fixture(scope="module")
def model(kept_folder, tmp_path_factory):
    return shutil.copytree(checkpoints.kept("wide", kept_folder("models")), tmp_path_factory.mktemp("hub") / "tiny")


@pytest.fixture(scope="module")
def needed_bytes(model):
    tensors = checkpoints.read_tensors(model).items()
    return sum(2 * tensor.size for name, tensor in tensors if re.search(r"layers\.[23]\.", name))


@pytest.fixture(scope="module")
def reference(model, home):
    with ThreadedSwarm(model, home / "cache") as swarm:
        swarm.start((0, 8))
        with Swarm(model, swarm.addresses) as client:
            return client.forward(IDS, (0, 2)), client.forward(IDS, (0, 4)).tolist()


def pack(name, cache):
    """Prepare layers 2:4 in this process, and return the fingerprint and the hash of each packed file."""
    loader = Loader(open_checkpoint(name, cache), "bf16", cache)
    loader.prepare((2, 4))
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in cache.rglob("*.packed")}
    assert len(hashes) == 2
    return loader.fingerprint, hashes


@pytest.fixture(scope="module")
def packed(model, tmp_path_factory):
    return pack(model, tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def hub(model, tmp_path):
    with Hub(model) as server, server.in_this_process(tmp_path / "hf"):
        yield server


@pytest.fixture
def swarm(cache):
    with LocalSwarm(NAME, cache) as local:
        yield local


@pytest.fixture
def env(hub, tmp_path):
    return hub.environment(tmp_path / "hf")


def assert_serves(swarm, model, reference):
    with Swarm(model, swarm.addresses) as client:  # a folder of the same weights has the same fingerprint
        assert client.forward(reference[0], (2, 4)).tolist() == reference[1]


def fetched_bytes(tmp_path):
    return sum(path.stat().st_size for path in tmp_path.glob("cache/layers/*/*.fetched/*[0-9]"))


@pytest.mark.slow
def test_a_node_fetches_only_its_layers_reports_progress_and_is_not_routed_to_before(
    hub, env, swarm, model, needed_bytes, reference, tmp_path
):
    hub.hold_at = needed_bytes // 2
    first = swarm.start(None)
    node = swarm.launch((2, 4), env)
    wait_until(lambda: node.log.count("Downloading: ") >= 3)
    assert re.search(r"Downloading 3\.15 MB\. It needs .* of disk .* is free\.\nDownloading: 0 B of 3\.15 MB", node.log)
    (status,) = json.loads(call_command("status", "--json", "--join", first.address).stdout)["models"]
    assert (status["nodes"][0]["state"], status["missing"]) == ("loading", [[0, 8]])

    hub.hold_at = None
    hub.released.set()
    node.wait_until_ready()
    assert needed_bytes < hub.weight_bytes <= 1.05 * needed_bytes
    assert not list(tmp_path.glob("cache/layers/*/*.fetched"))
    assert_serves(swarm, model, reference)


def test_a_cut_transfer_resumes(hub, cache, needed_bytes, packed):
    hub.cut_at = needed_bytes // 2
    assert pack(NAME, cache) == packed
    assert hub.cut_at is None
    assert hub.weight_bytes <= 1.05 * needed_bytes


@pytest.mark.slow
def test_the_download_of_a_node_that_was_killed_goes_on_from_what_is_sound(
    hub, env, swarm, cache, needed_bytes, packed, tmp_path, caplog
):
    hub.hold_at = needed_bytes // 3
    node = swarm.launch((2, 4), env)
    wait_until(lambda: fetched_bytes(tmp_path) > 0.98 * hub.weight_bytes > 0.98 * hub.hold_at)
    node.kill()
    hub.hold_at = None
    after_power_cut = shutil.copytree(cache, tmp_path / "after a power cut")
    assert pack(NAME, cache) == packed
    assert (hub.weight_bytes <= 1.05 * needed_bytes, "is damaged" in caplog.text) == (True, False)

    for piece in after_power_cut.glob("layers/*/*.fetched/*[0-9]"):
        piece.write_bytes(bytes(piece.stat().st_size))
    hub.weight_bytes = 0
    assert pack(NAME, after_power_cut) == packed
    assert (hub.weight_bytes > needed_bytes, "is damaged" in caplog.text) == (True, True)


@pytest.mark.slow
def test_two_nodes_that_share_a_cache_fetch_once_and_restart_without_the_hub(
    hub, env, swarm, cache, model, needed_bytes, reference
):
    for node in [swarm.launch((2, 4), env) for _ in range(2)]:
        node.wait_until_ready()
    assert hub.weight_bytes <= 1.05 * needed_bytes
    for node in swarm.nodes:
        node.kill()
    hub.__exit__()
    with ThreadedSwarm(NAME, cache) as restarted:
        restarted.start((2, 4))
        assert_serves(restarted, model, reference)


def test_cached_layers_need_neither_a_request_nor_a_token(hub, cache, packed, monkeypatch):
    pack(NAME, cache)
    hub.token = "one that the node does not have"
    assert pack(NAME, cache) == packed
    hub.requests.clear()
    monkeypatch.setattr(hf.constants, "HF_HUB_OFFLINE", True)
    assert pack(NAME, cache) == packed
    assert not hub.requests


def fill_hugging_face_cache(model, tmp_path):
    repository = tmp_path / "hf" / "hub" / "models--friends--tiny"
    snapshot = checkpoints.copy_of(model, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return snapshot


@pytest.mark.parametrize(("offline", "name"), [(False, NAME), (True, NAME), (True, f"{NAME}@{COMMIT}")])
def test_files_in_the_hugging_face_cache_are_used(hub, cache, model, packed, tmp_path, monkeypatch, offline, name):
    fill_hugging_face_cache(model, tmp_path)
    monkeypatch.setattr(hf.constants, "HF_HUB_OFFLINE", offline)
    assert pack(name, cache) == packed
    assert hub.weight_bytes == 0


def test_a_truncated_file_in_the_hugging_face_cache_is_named_and_fetched_again(
    hub, cache, model, packed, tmp_path, caplog
):
    for path in fill_hugging_face_cache(model, tmp_path).glob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1000])
    assert pack(NAME, cache) == packed
    assert re.search(r"model-0000\d-of-\d+\.safetensors is damaged", caplog.text)


def test_weights_cached_under_an_older_commit_are_used_and_a_cut_tokenizer_is_fetched_again(
    hub, cache, model, packed, tmp_path, caplog
):
    snapshot = fill_hugging_face_cache(model, tmp_path)
    (blobs := snapshot.parents[1] / "blobs").mkdir()
    for path in snapshot.glob("*.safetensors"):
        path.rename(blobs / hashlib.sha256(path.read_bytes()).hexdigest())
    (snapshot / "tokenizer.json").write_text('{"version": ')
    assert pack(NAME, cache) == packed
    assert "tokenizer.json is damaged" in caplog.text
    assert hub.weight_bytes == 0


@pytest.mark.slow
def test_a_node_stops_when_asked_although_the_hub_stalls(hub, env, swarm):
    hub.hold_at = 0
    node = swarm.launch((2, 4), env)
    wait_until(lambda: any("Range" in headers for _, _, headers in hub.requests))
    assert node.stop(timeout_s=60) == 0


def test_a_folder_that_lacks_a_file_is_refused_by_name(model, tmp_path):
    lost = sorted(checkpoints.copy_of(model, tmp_path / "copy").glob("*.safetensors"))[1]
    lost.unlink()
    assert f"has no {lost.name}" in error_of(call_command("node", lost.parent, "--listen", "127.0.0.1:0"))


def test_the_token_opens_a_gated_revision_and_does_not_follow_a_redirect(hub, cache, model, packed, monkeypatch):
    hub.token = "hf_secret"
    monkeypatch.setenv("HF_TOKEN", hub.token)
    with Hub(model) as storage:
        hub.redirect_to = storage.url
        assert pack(f"{NAME}@v1", cache) == packed
    assert any("/resolve/v1/" in path for _, path, _ in hub.requests)
    assert storage.weight_bytes > 0
    assert not any("Authorization" in headers for _, _, headers in storage.requests)


@pytest.mark.parametrize(
    ("name", "trouble", "message"),
    [
        ("friends/tinny", {}, "Check the spelling"),
        (f"{NAME}@v9", {}, "revision"),
        (NAME, {"token": "x"}, "Accept its licence"),
        (NAME, {"ignores_ranges": True}, "does not send the parts"),
        (NAME, {"files": ["m.gguf"]}, "GGUF"),
        (
            NAME,
            {"files": ["adapter_config.json", "adapter_model.safetensors"]},
            f"{NAME} holds a PEFT adapter",
        ),
        (NAME, {"files": ["config.json", "tokenizer.json", "pytorch_model.bin"]}, "pickled"),
    ],
)
def test_what_cannot_be_fetched_is_explained(hub, model, tmp_path, name, trouble, message):
    vars(hub).update(trouble)
    if "files" in trouble:
        (folder := tmp_path / "repository").mkdir()
        for file in trouble["files"]:
            (folder / file).write_bytes((model / file).read_bytes() if (model / file).exists() else b"")
        hub.folder = folder
    assert message in error_of(call_command("node", name, "--listen", "127.0.0.1:0", "--home", tmp_path))
    assert not list(tmp_path.rglob("*.packed"))


@pytest.mark.slow
def test_chat_finds_the_swarms_model_on_the_hub_and_fetches_no_weights(hub, env, threaded, model, tmp_path):
    address = threaded.start((0, 8), model, name=NAME)
    result = run_command("chat", "Hi", "--max-tokens", 5, "--join", address, "--home", tmp_path, env=env)
    assert (result.returncode, result.stderr, hub.weight_bytes) == (0, "", 0)
