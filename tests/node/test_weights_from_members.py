"""In a private swarm, nodes get the small files and their layers from members."""

import asyncio
import itertools
import logging
import shutil
from dataclasses import replace as replace_field

import msgspec
import pytest
from msgspec.structs import replace

from layerswarm.client.discovery.connection import Connection
from layerswarm.client.discovery.saved_model import pin_files
from layerswarm.common.errors import LocalError, PeerError, SecretError
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.bundle import contents
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.node.sharing import seeder
from layerswarm.node.sharing.store import model_key
from layerswarm.protocol import messages as m
from layerswarm.protocol.identity.keys import short
from layerswarm.sim_net import memory
from layerswarm.sim_net.clock import true_time
from support import checkpoints, families, gguf_models
from support.hub import NAME, Hub
from support.members import SECRET, Friends, packed_files
from support.room import memory_for
from support.swarms import call_command, now, until, virtual

WHOLE = (0, 6)
NO_SPARES = {"spare_bytes": 0}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its layers have about 50 blocks each."""
    model = checkpoints.random_model(intermediate_size=2816)
    return checkpoints.save(model.bfloat16(), tmp_path_factory.mktemp("models") / "wide")


def size_of(files):
    return sum(map(len, files.values()))


def has_the_owners_units(folder, disk, count):
    ours = packed_files(folder / disk)
    return len(ours) == count and ours.items() <= packed_files(folder / "owner").items()


def damage(frame):
    content = frame.message.content
    return frame._replace(message=replace(frame.message, content=bytes([content[0] ^ 1]) + content[1:]))


def is_whole_block(frame):
    return isinstance(frame.message, m.Block) and len(frame.message.content) == m.BLOCK_BYTES


def serving(swarm):
    offers = [each.node.describe().offer for each in swarm.nodes if not each.machine.is_dead]
    return [offer for offer in offers if offer and offer.state == "serving"]


def is_covered(swarm):
    return {layer for offer in serving(swarm) for layer in range(offer.start, offer.stop)} == set(range(6))


# The small files


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", contents.SMALL_FILES[-1]])
def test_the_invites_hash_pins_each_small_file_and_not_the_folders_name(tiny, tmp_path, name):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    pinned = pin_files(open_checkpoint(tiny, tmp_path))
    assert pin_files(open_checkpoint(copy, tmp_path)) == pinned
    (copy / name).parent.mkdir(exist_ok=True)
    (copy / name).write_text("{}")
    assert pin_files(open_checkpoint(copy, tmp_path)) != pinned


@virtual
async def test_small_files_are_fetched_once_and_only_the_pinned_ones_are_taken(tiny, tmp_path):
    async with Friends(tiny, tmp_path) as swarm:
        owner = await swarm.owner(WHOLE)
        with pytest.raises(LocalError, match=r"No member gave the config .* other files than the invite names"):
            await swarm.locate("ann", files_hash="0" * 32)
        swarm.alter = lambda _, frame: damage(frame) if isinstance(frame.message, m.Block) else frame
        with pytest.raises(LocalError, match="damaged"):
            await swarm.locate("ann")
        swarm.alter = lambda _, frame: frame
        model = await swarm.locate("ann")
        await owner.stop()
        (tmp_path / model / "tokenizer_config.json").write_text('{"chat_template": "changed"}')
        assert await swarm.locate("ann") == model
    checkpoint = open_checkpoint(model, tmp_path / "ann")
    assert (checkpoint.source.name, checkpoint.weights()[0]) == ("tiny", swarm.invite.fingerprint)
    assert pin_files(checkpoint) == swarm.invite.files_hash


@virtual
async def test_names_in_a_bundle_are_no_paths_and_its_size_is_capped(tiny, tmp_path, monkeypatch):
    async with Friends(tiny, tmp_path) as swarm:
        await swarm.owner(WHOLE)
        bundle = contents.decode_bundle(contents.encode_bundle(open_checkpoint(tiny, tmp_path).source), "")
        bundle.files.update({"../../escaped.txt": b"", "escaped.py": b""})
        files_hash = contents.store_bundle(msgspec.msgpack.encode(bundle), tmp_path / "owner")
        await swarm.locate("ann", files_hash=files_hash)
        assert not list(tmp_path.rglob("escaped*"))
        swarm.alter = lambda _, frame: frame._replace(message=replace(frame.message, size_bytes=2**40))
        with pytest.raises(LocalError, match="No member gave"):
            await swarm.locate("bob")


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["", "+long"])
@virtual
async def test_a_ggufs_bundle_has_the_tensors_of_its_config_and_opens_with_the_swarms_context(tmp_path, choice):
    folder, _ = families.save("phi3-longrope", tmp_path)
    file = gguf_models.convert(folder, tmp_path / "phi.gguf")
    async with Friends(f"{file}{choice}", tmp_path) as swarm:
        await swarm.owner((0, 1))
        checkpoint = open_checkpoint(await swarm.locate("ann"), tmp_path / "ann")
    assert (checkpoint.source.name, checkpoint.weights()[0]) == (f"phi{choice}", swarm.invite.fingerprint)


# Transfers


@virtual
async def test_friends_serve_a_model_that_only_the_owner_has_also_through_a_relay(tiny, tmp_path):
    async with Friends(tiny, tmp_path) as swarm:
        relay = await swarm.add_node(settings={"secret": SECRET})
        owner = await swarm.owner(WHOLE, accepts_calls=False)
        expected = await swarm.answer("client")
        await swarm.friend("ann", (0, 3), accepts_calls=False, **NO_SPARES)
        await swarm.friend("bob", (3, 6), accepts_calls=False, **NO_SPARES)
        await owner.stop()
        assert await swarm.answer("ann") == expected
    assert relay.node.relay.relayed_bytes > size_of(packed_files(tmp_path / "owner"))
    assert has_the_owners_units(tmp_path, "ann", 4)


@virtual
async def test_a_gguf_is_passed_on_with_its_own_values_or_at_any_precision(tiny, tmp_path):
    file = gguf_models.convert(tiny, tmp_path / "tiny-Q5_0.gguf", lambda _: "Q5_0")
    async with Friends(file, tmp_path) as swarm:
        owner = await swarm.owner(WHOLE)
        expected = await swarm.answer("client")
        await swarm.friend("ann", **NO_SPARES)
        other = await swarm.friend("bob", (2, 3), precision="int8", **NO_SPARES)
        await asyncio.gather(owner.stop(), other.stop())
        assert await swarm.answer("ann") == expected
    assert {label for label, _ in packed_files(tmp_path / "ann")} == {"gguf"}
    Loader(open_checkpoint(file, tmp_path / "alone"), "int8", tmp_path / "alone").prepare((2, 3))
    assert packed_files(tmp_path / "bob") == packed_files(tmp_path / "alone")


@pytest.mark.parametrize("victim", ["receiver", "sender"])
@pytest.mark.slow
@virtual
async def test_a_transfer_that_is_killed_goes_on_where_it_was(wide, tmp_path, victim):
    async with Friends(wide, tmp_path) as swarm:
        await swarm.add_node(settings={"secret": SECRET})
        owner = await swarm.owner(WHOLE)
        size = size_of(packed_files(tmp_path / "owner"))
        machine = swarm.net.add_machine()
        joining = asyncio.create_task(swarm.friend("ann", WHOLE, machine=machine))
        await until(lambda: swarm.sent.total() > 0.55 * size)
        assert list(tmp_path.glob("ann/layers/*/*.partial"))
        if victim == "sender":
            owner.kill()
            await asyncio.sleep(30)
            await swarm.owner(WHOLE)
            await joining
        else:
            machine.kill()
            joining.cancel()
            await asyncio.wait([joining])
            await swarm.friend("ann", WHOLE)
    assert has_the_owners_units(tmp_path, "ann", len(packed_files(tmp_path / "owner")))
    assert size < swarm.sent.total() <= 1.1 * size


@pytest.mark.slow
@virtual
async def test_damaged_blocks_are_fetched_again_and_a_source_of_nothing_else_is_shunned(wide, tmp_path, caplog):
    async with Friends(wide, tmp_path) as swarm:
        owner = await swarm.owner(WHOLE)
        counter = itertools.count()
        swarm.alter = lambda _, frame: damage(frame) if is_whole_block(frame) and next(counter) % 5 == 0 else frame
        ann = await swarm.friend("ann", (1, 4), **NO_SPARES)
        assert has_the_owners_units(tmp_path, "ann", 3)
        swarm.alter = lambda sender, frame: damage(frame) if sender is ann.machine and is_whole_block(frame) else frame
        await swarm.friend("bob", (1, 4), **NO_SPARES)
    assert has_the_owners_units(tmp_path, "bob", 3)
    assert f"Member {short(ann.peer_id)} sends damaged blocks" in caplog.text
    assert swarm.sent[ann.machine] < 0.1 * swarm.sent[owner.machine]


@pytest.mark.slow
@virtual
async def test_several_sources_share_a_transfer_and_each_keeps_to_its_rate(wide, tmp_path):
    async with Friends(wide, tmp_path) as swarm:
        owner = await swarm.owner(WHOLE, transfer_bytes_per_s=250_000)
        began = now()
        ann = await swarm.friend("ann", (1, 4), transfer_bytes_per_s=250_000, **NO_SPARES)
        alone_s = now() - began
        size = size_of(packed_files(tmp_path / "ann"))
        swarm.sent.clear()
        began = now()
        await swarm.friend("bob", (1, 4), **NO_SPARES)
        assert 0.95 * size / 500_000 < now() - began < 0.7 * alone_s
        assert min(swarm.sent[owner.machine], swarm.sent[ann.machine]) > 0.4 * size
        began = now()
        await swarm.friend("eve", (1, 2), transfer_bytes_per_s=125_000, **NO_SPARES)
        assert now() - began > 0.95 * size / 3 / 125_000


@pytest.mark.slow
@virtual
async def test_a_transfer_gives_way_to_a_stream_on_a_thin_uplink(wide, tmp_path, monkeypatch):
    bytes_per_s = 1e6
    free_at = {}

    def post_through_uplink(pipe, payload):
        free_at[pipe.machine] = max(free_at.get(pipe.machine, 0), true_time()) + len(payload or b"") / bytes_per_s
        pipe.other._inbox.append((free_at[pipe.machine] + 0.002, payload))
        pipe.other._has_mail.set()

    monkeypatch.setattr(memory._MemoryPipe, "_post", post_through_uplink)
    async with Friends(wide, tmp_path) as swarm:
        await swarm.owner(WHOLE)
        client = await swarm.client("client", draft=None)

        async def gaps_s(tokens):
            times = [now() async for _ in client.generate([5, 6], max_tokens=tokens, ignore_eos=True)]
            return [later - earlier for earlier, later in itertools.pairwise(times)]

        usual_s = max(await gaps_s(10))
        joining = asyncio.create_task(swarm.friend("ann", WHOLE))
        await until(lambda: swarm.sent.total() > 2e6)
        await gaps_s(30)  # in which the window shrinks
        before = swarm.sent.total()
        during_s = await gaps_s(100)
        assert (swarm.sent.total() > before + 5 * m.BLOCK_BYTES, joining.done()) == (True, False)
        assert max(during_s) < usual_s + 2.1 * m.BLOCK_BYTES / bytes_per_s
        await joining


# Members that are wrong, and strangers


@virtual
async def test_a_source_with_other_weights_is_outvoted_and_reported(tiny, tmp_path, caplog):
    async with Friends(tiny, tmp_path) as swarm:
        await swarm.owner((0, 1))
        liar = await swarm.friend("liar", (2, 4), **NO_SPARES)
        (folder,) = tmp_path.glob("liar/layers/*")
        with (folder / "layer-2.packed").open("r+b") as unit:  # in place, since Windows replaces no mapped file
            unit.write((folder / "layer-3.packed").read_bytes())  # a sound unit, but the wrong one
        await swarm.friend("ann", (2, 3), **NO_SPARES)
    assert has_the_owners_units(tmp_path, "ann", 1)
    assert "Members disagree about layer-2 at bf16" in caplog.text
    assert f"On {short(liar.peer_id)}, run" in caplog.text


@virtual
async def test_a_unit_that_has_rotted_on_disk_is_not_passed_on_and_is_fetched_again(tiny, tmp_path, caplog):
    async with Friends(tiny, tmp_path) as swarm:
        await swarm.owner((0, 1))
        ann = await swarm.friend("ann", (2, 4), **NO_SPARES)
        ann.node.duty.set_paused(True)  # which unmaps its files, as the end of a process would
        await until(lambda: ann.node.duty.state == "paused")
        await ann.stop()
        for path in (*tmp_path.glob("ann/layers/*/layer-2.packed"), *tmp_path.glob("owner/layers/*/layer-2.packed")):
            path.write_bytes(bytes(100) + path.read_bytes()[100:])
        await swarm.friend("ann", (2, 4), **NO_SPARES)
    assert has_the_owners_units(tmp_path, "ann", 2)
    assert caplog.text.count("layer-2.packed is damaged") == 2


@virtual
async def test_strangers_get_no_weights_and_an_open_swarm_shares_none(tiny, tmp_path):
    async with Friends(tiny, tmp_path) as swarm:
        private = await swarm.owner(WHOLE)
        public = await swarm.owner(WHOLE, settings={"secret": None, "join": []})
        item = m.Item(model_key(swarm.invite.fingerprint), "bf16", "layer-0")
        peers = Connection(swarm.net.add_machine().host, []).peers
        for request in (m.ListUnits(item.key), m.HashItem(item), m.ReadBlock(item, 0)):
            with pytest.raises(SecretError):
                await (await peers.dial(private.address)).request(request, m.Block)
            with pytest.raises(PeerError, match="does not serve that request"):
                await (await peers.dial(public.address)).request(request, m.Block)
        await peers.close()
        with pytest.raises(LocalError, match="whose weights only the members of its swarm have"):
            await swarm.friend("ann", (0, 1), settings={"secret": None, "join": [public.address]})


@virtual
async def test_a_members_requests_name_no_paths_and_are_limited(tiny, tmp_path):
    async with Friends(tiny, tmp_path) as swarm:
        owner = await swarm.owner(WHOLE)
        item = m.Item(model_key(swarm.invite.fingerprint), "bf16", "layer-0")
        peers = Connection(swarm.net.add_machine().host, [], SECRET).peers
        link = await peers.dial(owner.address)
        await link.request(m.HashItem(item), m.ItemHash)
        odd = [replace(item, unit="../label"), replace(item, unit="layer-6"), replace(item, precision="..")]
        for request in [*map(m.HashItem, odd), *(m.ReadBlock(each, 0) for each in odd), m.ReadBlock(item, 2**62)]:
            with pytest.raises(PeerError, match="does not have that"):
                await link.request(request, m.Block)
        flood = [link.request(m.ReadBlock(item, 0), m.Block) for _ in range(200)]
        replies = await asyncio.gather(*flood, return_exceptions=True)
        assert sum(isinstance(reply, m.Block) for reply in replies) == seeder.MAX_REQUESTS_PER_PEER
        await peers.close()


@virtual
async def test_a_member_that_never_has_a_unit_ready_holds_nobody_up_for_good(tiny, tmp_path):
    async with Friends(tiny, tmp_path) as swarm:
        await swarm.owner((0, 1))
        ann = await swarm.friend("ann", (2, 3), **NO_SPARES)
        await swarm.locate("bob")
        swarm.alter = lambda sender, frame: frame._replace(message=m.ItemHash()) if sender is ann.machine else frame
        await swarm.friend("bob", (2, 3), **NO_SPARES)
    assert has_the_owners_units(tmp_path, "bob", 1)


@virtual
async def test_a_member_that_refuses_the_new_requests_as_the_release_does_serves_on(tiny, tmp_path):
    async with Friends(tiny, tmp_path) as swarm:
        old = await swarm.owner((0, 3), disk="old")
        for kind in (m.ListUnits, m.HashItem, m.ReadBlock):
            old.node._peers.handle(kind, lambda _link, _request: None)
        await swarm.owner((5, 6))
        await swarm.friend("ann", (2, 5))
        await asyncio.sleep(30)
        assert (swarm.sent[old.machine], len(await swarm.answer("ann"))) == (0, 8)
    assert has_the_owners_units(tmp_path, "ann", 8)  # the old one is no source, so its layers have a spare too


# The hub


@pytest.mark.slow
@virtual
async def test_a_house_downloads_each_layer_once_and_no_token_goes_to_a_peer(wide, tmp_path, monkeypatch):
    with Hub(wide) as hub, hub.in_this_process(tmp_path):
        hub.token = "hf_" + "t" * 30
        monkeypatch.setenv("HF_TOKEN", hub.token)
        async with Friends(NAME, tmp_path) as swarm:
            swarm.invite = replace_field(swarm.invite, hub_name=NAME)
            payloads = []
            swarm.net.tamper = lambda _sender, _receiver, payload: payloads.append(payload) or payload
            await swarm.add_node(settings={"secret": SECRET})
            assert await swarm.locate("ann") == NAME
            await asyncio.gather(swarm.owner((0, 4)), swarm.friend("ann", (1, 6)), swarm.friend("bob", (2, 5)))
            await swarm.friend("eve", WHOLE)
            with monkeypatch.context() as elsewhere:  # a machine with no token, and nothing cached
                elsewhere.delenv("HF_TOKEN")
                elsewhere.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
                assert await swarm.locate("guest") != NAME
            await swarm.friend("guest", WHOLE)
    assert packed_files(tmp_path / "guest") == packed_files(tmp_path / "eve")
    assert hub.weight_bytes < 1.1 * (wide / "model.safetensors").stat().st_size
    assert not [payload for payload in payloads if hub.token.encode() in payload]


# Placement and spares


@virtual
async def test_without_a_source_a_node_says_what_it_waits_for_and_goes_on_when_one_comes(tiny, tmp_path, caplog):
    async with Friends(tiny, tmp_path) as swarm:
        owner = await swarm.owner(WHOLE)
        await swarm.friend("ann", (0, 4), **NO_SPARES)
        await owner.stop()
        joining = asyncio.create_task(swarm.friend("bob", (3, 6), **NO_SPARES))
        await asyncio.sleep(60)
        assert caplog.text.count("Waiting for a member that has layers 4:6 and the head at bf16") == 1
        await swarm.owner((0, 1))
        await joining


@pytest.mark.parametrize(("held", "expected"), [(WHOLE, (0, 6, "int8")), ((1, 4), (1, 4, "int8"))])
@virtual
async def test_a_newcomer_takes_the_precision_and_layers_that_members_can_supply(tiny, tmp_path, held, expected):
    async with Friends(tiny, tmp_path) as swarm:
        owner = await swarm.owner((0, 1))
        await swarm.friend("ann", held, precision="int8", **NO_SPARES)
        await owner.stop()
        offer = (await swarm.friend("bob", precision=None)).node.describe().offer
        assert (offer.start, offer.stop, offer.precision) == expected


@pytest.mark.slow
@virtual
async def test_spares_let_the_others_go_on_at_a_lower_precision_without_the_owner(tiny, tmp_path, caplog):
    caplog.set_level(logging.INFO, "layerswarm")
    options = {"precision": None, "context": 64, "memory_bytes": memory_for(tiny, tmp_path, (4, 6), 64)}
    async with Friends(tiny, tmp_path) as swarm:
        await swarm.add_node(settings={"secret": SECRET})
        owner = await swarm.owner((0, 2))
        friends = await asyncio.gather(swarm.friend("ann", **options), swarm.friend("bob", **options))
        await asyncio.sleep(60)
        assert (is_covered(swarm), {offer.precision for offer in serving(swarm)}) == (True, {"bf16"})
        ann, bob = (packed_files(tmp_path / disk, "bf16").keys() for disk in ("ann", "bob"))
        assert {unit for _, unit in ann | bob} == {"embedding", "head", *(f"layer-{index}" for index in range(6))}
        for node in (owner, *friends):
            await node.stop()
        for disk in ("ann", "bob"):
            await swarm.friend(disk, **options)
        await until(lambda: is_covered(swarm), 120)
        assert len(await swarm.answer("ann")) == 8
    assert "of spare layers for the other members" in caplog.text


@virtual
async def test_spares_stay_within_their_budget_and_the_cache_commands_know_them(tiny, tmp_path):
    async with Friends(tiny, tmp_path) as swarm:
        await swarm.owner((0, 1), spare_bytes=200_000)
        await swarm.friend("ann", (5, 6), spare_bytes=400_000)
        own = packed_files(tmp_path / "ann")
        await asyncio.sleep(60)
    assert 200_000 < size_of(packed_files(tmp_path / "ann")) - size_of(own) <= 400_000
    assert sum(map(len, packed_files(tmp_path / "owner").values())) < 200_000 + 250_000
    assert " spare)" in call_command("cache", "list", "--cache", tmp_path / "ann").stdout
    assert call_command("cache", "remove", "tiny", "--spare", "--cache", tmp_path / "ann").returncode == 0
    assert packed_files(tmp_path / "ann") == own
