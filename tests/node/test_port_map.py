import asyncio
import contextlib
import logging
import socket

import pytest

from layerswarm.node.p2p.port_map import PortMap
from layerswarm.protocol.transport.address import Address
from support.router import OUTSIDE, Router


@contextlib.asynccontextmanager
async def mapping(router):
    search = socket.socket(type=socket.SOCK_DGRAM)
    search.bind(("127.0.0.1", 0))
    async with router.running("127.0.0.1", search):
        port_map = PortMap(Address("127.0.0.1", 7447), search.getsockname())
        task = asyncio.create_task(port_map.keep_forever())
        await port_map.is_known.wait()
        yield port_map.address
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.parametrize("only_permanent", [False, True])
async def test_a_taken_port_is_left_to_its_owner_and_another_is_held_until_the_end(only_permanent):
    router = Router(only_permanent=only_permanent)
    router.table[7447] = "a neighbour"
    async with mapping(router) as address:
        assert (address.host, router.table[address.port]) == (OUTSIDE, "127.0.0.1:7447")
    assert router.table == {7447: "a neighbour"}


@pytest.mark.parametrize(
    ("settings", "reason"), [({"refuses": True}, "refused"), ({"outside": "100.64.0.9"}, "behind another router")]
)
async def test_a_router_that_cannot_help_is_explained(settings, reason, caplog):
    caplog.set_level(logging.INFO, "layerswarm")
    async with mapping(router := Router(**settings)) as address:
        assert (address, router.table, reason in caplog.text) == (None, {}, True)
