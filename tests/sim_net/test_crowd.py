"""The trials of `python -m benchmarks crowd`, at smaller sizes."""

import asyncio

import pytest

from layerswarm.routing.covering import gaps
from layerswarm.sim_net.testing.crowd import Crowd
from layerswarm.sim_net.testing.trials import count_offers_found, grow, try_lookups, try_placement
from support.swarms import virtual

pytestmark = pytest.mark.slow


@virtual
async def test_lookups_succeed_in_few_messages_with_many_offers_and_after_a_third_falls_silent():
    async with Crowd() as crowd:
        await grow(crowd, 60)
        whole = await try_lookups(crowd, 60)
        assert (whole.found_share, 20 <= whole.queries < 35) == (1, True)
        assert await count_offers_found(crowd, 40) == 40
        assert (await try_lookups(crowd, 60, vanishing_share=0.3)).found_share == 1


@virtual
async def test_mixed_volunteers_spread_out_stop_moving_and_close_a_gap():
    async with Crowd() as crowd:
        settling = await try_placement(crowd, 7, quiet_s=350)
        assert (settling.share_of_bound > 0.3, settling.is_still) == (True, True)
        for member, node in list(crowd.volunteers.items()):
            if node.current_offer().start == 0:
                crowd.remove(member)
        assert gaps(crowd.serving())
        async with asyncio.timeout(5000):
            while gaps(crowd.serving()):
                await asyncio.sleep(10)


@virtual
async def test_lookups_find_honest_records_although_a_fifth_of_the_peers_is_hostile():
    async with Crowd() as crowd:
        await grow(crowd, 60)
        crowd.corrupt(crowd.net.rng.sample(crowd.alive, 12))
        assert (await try_lookups(crowd, 60)).found_share == 1
