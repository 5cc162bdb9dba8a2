"""The features that were built apart, in one request."""

import asyncio
import contextlib
import json

import anthropic
import jsonschema
import pytest

from layerswarm.client import AsyncSwarm, Timing
from layerswarm.client.discovery.connection import Connection
from layerswarm.gateway.catalogue import Catalogue
from layerswarm.gateway.guard import Guard
from layerswarm.gateway.server import Gateway
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.protocol.transport.address import Address
from layerswarm.sim_net.testing.questions import write_random_adapter
from layerswarm.sim_net.virtual import VirtualSwarm
from support import gguf_models
from support.members import SECRET, Friends, packed_files
from support.swarms import collect

pytestmark = pytest.mark.slow

FAR = {"delay_s": 0.012, "compute_s": 0.001}
WORD = {"type": "string", "pattern": "^[a-z]{12}$"}
FIELDS = dict.fromkeys(["first_name", "family_name", "place_of_birth", "occupation"], WORD)
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
REQUEST = {
    "model": "mine",
    "max_tokens": 200,
    "messages": [{"role": "user", "content": "Who are you?"}],
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
}


@contextlib.asynccontextmanager
async def members_gateway(swarm, adapter):
    """Yield a client of a gateway on a machine that has only the invite, and the swarm that serves `mine` there."""
    join = [each.address for each in swarm.nodes]
    secret_file = swarm.folder / "secret"
    secret_file.write_text(f"layerswarm-secret-1:{SECRET.hex()}\n")
    cache = swarm.folder / "gateway"
    options = {"secret_file": secret_file, "cache": cache, "audit": 0, "wait": 60}

    def make_swarm(model):
        return AsyncSwarm(model, join, host=swarm.net.add_machine(**FAR).host, **options)

    connection = Connection(swarm.net.add_machine().host, join, SECRET)
    catalogue = Catalogue(connection, [await swarm.locate("gateway")], make_swarm, cache, adapters={"mine": adapter})
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(connection.close)
        stack.push_async_callback(catalogue.aclose)
        await connection.join()
        await catalogue.start()
        address = await stack.enter_async_context(Gateway(catalogue, Guard(Address("127.0.0.1", 0), None)).serving())
        client = anthropic.AsyncAnthropic(base_url=f"http://127.0.0.1:{address.port}", api_key="none", max_retries=0)
        yield await stack.enter_async_context(client), next(iter(catalogue.adapted)).swarm


def note_streams(client):
    """Return a list that gets each stream which the client begins, with its prompt and its options."""
    noted = []
    generate = client.generate

    def note(ids, **options):
        noted.append((generate(ids, **options), ids, options))
        return noted[-1][0]

    client.generate = note
    return noted


def test_a_friends_recurrent_gguf_with_an_adapter_drafts_and_a_schema_answers_anthropics_client_through_a_kill(
    tmp_path, home
):
    """The nodes are in memory, but the clock is the real one, since the gateway has threads and a socket."""
    file = gguf_models.recurrent_gguf(tmp_path)
    original = tmp_path / "qwen"
    adapter = str(write_random_adapter(open_checkpoint(original, tmp_path), tmp_path / "adapter", 0))

    async def ask_and_kill():
        async with VirtualSwarm(file, home) as alone, Friends(file, tmp_path) as swarm:
            await alone.add_node((0, 6), compute_s=0)
            await swarm.owner((0, 3), **FAR)
            await asyncio.gather(*(swarm.friend(name, (3, 6), draft=str(original), **FAR) for name in ("ann", "bob")))
            async with members_gateway(swarm, adapter) as (client, mine):
                noted = note_streams(mine)
                async with client.messages.stream(**REQUEST) as reply:
                    await anext(reply.text_stream)
                    ((stream, ids, options),) = noted
                    swarm.by_id(stream.route[-1].peer_id).kill()
                    message = await reply.get_final_message()

                texts = []
                for each in (adapter, None):
                    machine = alone.net.add_machine(0, 0)
                    plain = await alone.add_client(machine, adapter=each, audit=0, timing=Timing(ring=False))
                    tokens = await collect(plain.generate(ids, **options | {"seed": stream.seed}))
                    texts.append("".join(token.text for token in tokens))
        return message, stream, texts

    message, stream, (expected, without_adapter) = asyncio.run(ask_and_kill())
    assert (message.stop_reason, message.model) == ("end_turn", "mine")
    assert message.content[0].text == expected != without_adapter
    jsonschema.validate(json.loads(expected), SCHEMA)
    assert (stream.failovers > 0, stream.guesses_accepted > 0) == (True, True)
    assert {label for label, _ in packed_files(tmp_path / "bob", "gguf")} == {"gguf"}
