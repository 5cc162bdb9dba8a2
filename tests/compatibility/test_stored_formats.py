"""Today's code writes the files that the release wrote, and reads them to the right values."""

import hashlib
import shutil
from unittest import mock

import numpy as np
import pytest

from layerswarm.client.discovery.connection import Connection, client_host
from layerswarm.client.discovery.reputation import DOUBT_S, Reputation
from layerswarm.dht.known import KnownPeers
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.cache import list_cached
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.sources.folder import recall_manifest
from layerswarm.protocol.identity.keystore import client_identity, node_identity
from layerswarm.protocol.identity.secret import read_secret
from layerswarm.protocol.transport.address import Address, Locality
from layerswarm.sim_net.processes import LocalSwarm
from layerswarm.sim_net.scenarios.scenario import read_scenario
from support.hub import NAME, Hub
from support.release import models, stored
from support.release.signed import FIRST, SECOND, SECRET
from support.release.source import GOLDEN
from support.release.values import as_released, read_table

SCENARIOS = read_table(GOLDEN / "scenarios.json")


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def no_progress(title, _total_bytes):
    pytest.fail(f"{title} should not be needed.")


@pytest.fixture
def old_home(tmp_path):
    return shutil.copytree(GOLDEN / "home", tmp_path / "home")


@pytest.mark.slow
def test_the_golden_files_are_what_the_release_writes(release, tmp_path):
    release.run("support.release.write", tmp_path / "written")
    assert files_in(tmp_path / "written") == files_in(GOLDEN)


@pytest.mark.slow
def test_todays_code_writes_the_same_files_and_packs_every_family_to_the_same_bytes(today, tmp_path):
    today.run("support.release.write", tmp_path / "written")
    assert read_table(tmp_path / "written" / "models.json") == read_table(GOLDEN / "models.json")
    written = files_in(tmp_path / "written")
    # Later fields and arguments may add to the first two, and the shipped scenarios may be edited.
    may_differ = ("messages", "interface", "scenarios")
    compared = {name: old for name, old in files_in(GOLDEN).items() if not name.startswith(may_differ)}
    # Where the hub lists a commit's files, that list stands in for the marks of absent ones, which are still read.
    compared = {name: old for name, old in compared.items() if not name.endswith(".absent")}
    assert not [name for name, old in compared.items() if written.get(name) != old]


def test_identities_keep_their_keys_and_their_count_of_starts(old_home):
    assert client_identity(old_home).peer_id == FIRST.peer_id
    with node_identity(old_home) as identity:
        assert (identity.peer_id, identity.starts) == (SECOND.peer_id, 3)


def test_a_retired_identity_works_again_under_its_old_name(old_home):
    (retired,) = old_home.glob("identities/*.retired-*.pem")
    retired.replace(old_home / "identities" / "node-0.pem")
    with node_identity(old_home) as identity:
        assert identity.public_key == stored.RETIRED_KEY.public_key().public_bytes_raw()


@pytest.mark.parametrize(
    ("secret", "join", "contacts", "reach"),
    [
        (None, [], stored.OPEN_CONTACTS, Locality.PUBLIC),
        (None, [Address.parse(stored.JOIN)], stored.OPEN_CONTACTS, Locality.PUBLIC),
        (SECRET, [], stored.PRIVATE_CONTACTS, Locality.PRIVATE),
    ],
    ids=["open", "open, with the same bootstrap peer", "private"],
)
async def test_known_peers_are_recalled(old_home, secret, join, contacts, reach):
    connection = Connection(client_host(old_home), [], secret)
    try:
        dht = mock.Mock(meet=mock.AsyncMock(return_value=True))  # so that nothing is dialled
        assert await KnownPeers(dht, connection.peers, secret, join).recall()
        assert [call.args[0] for call in dht.meet.call_args_list] == contacts
        assert connection.peers.reach == reach
    finally:
        await connection.close()


@pytest.mark.parametrize("damage", [b"\xff", b'"'], ids=["no UTF-8", "no JSON"])
async def test_a_damaged_list_of_known_peers_counts_as_none(old_home, damage):
    path = old_home / "identities" / "client.peers-open.json"
    path.write_bytes(path.read_bytes().replace(b'"addresses":["', b'"addresses":["' + damage))
    connection = Connection(client_host(old_home), [], None)
    try:
        assert len(KnownPeers(connection.dht, connection.peers, None, [])) == 0
    finally:
        await connection.close()


def test_reputations_keep_their_lies_doubts_failures_and_slowness(old_home):
    with mock.patch("time.time", return_value=stored.NOW):
        reputation = Reputation(client_identity(old_home).path)
        assert reputation.of(stored.LIAR).lie == "computed wrong results"
        assert reputation.of(stored.DOUBTED).doubted_until == stored.NOW + DOUBT_S
        assert reputation.of(stored.FAILING).failures == 1
        assert reputation.of(stored.SLOW).slowness == 3.5


def test_a_secret_is_read():
    assert read_secret(GOLDEN / "secret.txt") == SECRET


def test_packed_layers_and_a_manifest_load_without_the_weights(old_home, tmp_path):
    folder = models.save_in_two_files(stored.PACKED_MODEL, tmp_path)
    for path in folder.glob("*.safetensors"):
        path.unlink()
    shutil.copy(GOLDEN / "layerswarm-manifest.json", folder)
    cache = old_home / "cache"
    weights = Loader(open_checkpoint(folder, cache), "int4", cache, no_progress).load((0, 1))
    assert stored.hash_units(weights) == read_table(GOLDEN / "packed-values.json")
    embedding = weights.units["embedding"].matrices["embedding"].unpack()
    np.testing.assert_allclose(embedding, models.weights_of("embed_tokens.weight", (16, 32)), rtol=0, atol=0.002)


def test_the_labels_of_packed_layers_are_listed(old_home):
    listed = [(model.name, model.precision, model.layers) for model in list_cached(old_home / "cache")]
    assert listed == [(NAME, "bf16", []), (stored.PACKED_MODEL, "int4", [(0, 1)])]


def test_a_manifest_and_remembered_hashes_spare_the_hashing(tmp_path):
    folder = models.save_in_two_files(stored.PACKED_MODEL, tmp_path)
    expected, _ = open_checkpoint(folder, tmp_path / "cache").weights()
    (memo,) = tmp_path.glob("cache/hashes/*.json")
    shutil.copyfile(GOLDEN / "remembered-hashes.json", memo)
    assert open_checkpoint(folder, tmp_path / "cache").weights(no_progress)[0] == expected
    shutil.copy(GOLDEN / "layerswarm-manifest.json", folder)
    assert open_checkpoint(folder, tmp_path / "empty").weights(no_progress)[0] == expected


@pytest.mark.slow
def test_a_download_that_the_release_broke_off_goes_on_from_its_journal_and_memos(old_home, tmp_path):
    cache = old_home / "cache"
    (piece,) = cache.glob("layers/*/*.fetched/*[0-9]")
    begin, end = map(int, piece.suffix.removeprefix(".").split("-"))
    rest = f"bytes={begin + piece.stat().st_size}-{end - 1}"
    absent = {path.stem for path in cache.glob("hub/*/*.absent")}
    folder = models.save(stored.HUB_MODEL, tmp_path)
    with Hub(folder) as hub, LocalSwarm(NAME, cache) as swarm:
        swarm.start(stored.HUB_LAYERS, hub.environment(tmp_path / "hf"))
    ranges = [headers["Range"] for _, _, headers in hub.requests if "Range" in headers]
    assert rest in ranges
    assert not [each for each in ranges if each.startswith(f"bytes={begin}-")]
    assert not absent & {path.rpartition("/")[2] for _, path, _ in hub.requests}
    fresh = tmp_path / "fresh"
    Loader(open_checkpoint(folder, fresh), "bf16", fresh).prepare(stored.HUB_LAYERS)
    (expected,) = fresh.glob("layers/*/*.packed")
    assert (cache / expected.relative_to(fresh)).read_bytes() == expected.read_bytes()


def test_the_memo_of_a_hub_model_gives_the_size_and_hash_of_its_weights(tmp_path):
    content = (models.save(stored.HUB_MODEL, tmp_path) / "model.safetensors").read_bytes()
    (memo,) = GOLDEN.glob("home/cache/hub/*/manifest.json")
    listed = recall_manifest(memo).files["model.safetensors"]
    assert (listed.size, listed.sha256) == (len(content), hashlib.sha256(content).hexdigest())


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_means_what_it_meant_to_the_release(name):
    assert as_released(read_scenario(str(GOLDEN / "scenarios" / name)), SCENARIOS[name]) == SCENARIOS[name]
