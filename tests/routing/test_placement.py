import itertools
import random
from dataclasses import replace

import pytest

from layerswarm.protocol.messages import Footprint, Share
from layerswarm.routing.covering import close_gaps, gaps, missing_memory
from layerswarm.routing.holding import Holder, Room, memory_needed
from layerswarm.routing.placement import decide, layer_rates, place_newcomers

LAYERS, MB = 30, 10**6
SIZES = {
    precision: Footprint(0, layer * MB, ends * MB, ends * MB, ends * MB)
    for precision, layer, ends in (("bf16", 8, 16), ("int8", 4, 8), ("int4", 2, 8))
}


def node(name, memory_mb, layers=None, precision="bf16", speed=100.0, only=None):
    footprints = {only: SIZES[only]} if only else SIZES
    share = layers and Share(*layers, precision)
    return Holder(name, LAYERS, share, layers and speed, memory_mb * MB, footprints, is_new=not layers)


def fixed(name, layers, speed=100.0):
    return Holder(name, LAYERS, Share(*layers, "bf16"), speed)


def settle(holders, rng):
    """Let the nodes act one at a time, in random order, until none wants to. Returns them and the count of moves."""
    holders, moves = list(holders), 0
    while True:
        for index in rng.sample(range(len(holders)), len(holders)):
            if decision := decide(holders[index].peer_id, holders):
                moves += not holders[index].is_new
                speed = holders[index].layers_per_s or 100.0
                holders[index] = replace(holders[index], share=decision.share, layers_per_s=speed, is_new=False)
                break
        else:
            return holders, moves
        assert moves < 10 * len(holders), "the nodes chase each other"


@pytest.mark.parametrize("memory_mb", [7, 8, 23, 24, 100, 255, 256])
def test_room_is_exactly_what_fits(memory_mb):
    room = Room.of(SIZES["bf16"], memory_mb * MB, LAYERS)
    for layers in itertools.combinations(range(LAYERS + 1), 2):
        fits = memory_needed(SIZES["bf16"], layers, LAYERS) <= memory_mb * MB
        assert room.fits(*layers) == fits == any(a <= layers[0] and layers[1] <= b for a, b in room.ranges())


def test_a_newcomer_takes_a_gap_first_and_else_the_slowest_stretch():
    slow = [fixed("a", (0, 10)), fixed("b", (10, 20), speed=10), fixed("c", (20, 27))]
    assert decide("n", [*slow, node("n", 80, only="bf16")]).share.stop == 30
    assert decide("n", [*slow, fixed("d", (27, 30)), node("n", 80, only="bf16")]).share == Share(10, 20, "bf16")


def test_nodes_that_start_together_agree_on_different_layers():
    together = [node(name, 100) for name in "abc"]
    shares = [decide(each.peer_id, together).share for each in together]
    assert not gaps([replace(each, share=share) for each, share in zip(together, shares, strict=True)])
    assert {share.precision for share in shares} == {"bf16"}


@pytest.mark.parametrize(("memory_mb", "precision"), [(256, "bf16"), (255, "int8"), (127, "int4"), (20, "int4")])
def test_the_precision_is_the_highest_that_covers_the_model(memory_mb, precision):
    assert place_newcomers([node("a", memory_mb)])[0].share.precision == precision


@pytest.mark.parametrize("sizes", list(itertools.permutations([20, 26, 32])), ids=str)
def test_three_nodes_that_fit_only_at_int4_cover_it_in_any_order(sizes):
    holders = []
    for size in sizes:
        holders, _ = settle([*holders, node(str(size), size)], random.Random(0))
    assert (gaps(holders), {each.share.precision for each in holders}) == ([], {"int4"})


def test_a_spare_closes_a_gap_alone_and_a_chain_shifts_when_no_single_move_would():
    spare = [node("a", 96, (0, 10)), node("b", 96, (0, 10)), node("c", 80, (10, 20))]
    assert close_gaps(spare) == {"a": Share(20, 30, "bf16")}
    chain = [node("a", 120, (0, 13)), node("b", 96, (4, 16)), node("c", 64, (16, 24))]
    moves = close_gaps(chain)
    assert (sorted(moves), gaps([replace(each, share=moves.get(each.peer_id, each.share)) for each in chain])) == (
        ["b", "c"],
        [],
    )


def test_nodes_step_down_only_if_that_closes_the_gap_and_only_as_many_as_must():
    pair = [node("a", 96, (0, 10)), node("b", 96, (20, 30))]
    assert [share.precision for share in close_gaps(pair).values()] == ["int8"]
    assert decide("a", [node("a", 40, (0, 3))]) is None


def test_a_move_for_speed_must_be_clear_and_pay_for_its_download():
    crowded = [fixed("x", (0, 15), 300), fixed("y", (15, 30), 100), node("a", 136, (0, 15))]
    assert decide("a", crowded) == (Share(15, 30, "bf16"), "gain")
    assert decide("a", crowded, fetch_layer_s=235) is None
    assert decide("a", [fixed("x", (0, 15), 103), *crowded[1:]]) is None
    assert decide("a", [replace(crowded[0], is_settled=False), *crowded[1:]]) is None  # it would open a gap


def test_the_missing_memory_is_just_enough():
    holders = [node("a", 30, (0, 11), "int4"), fixed("b", (25, 30))]
    missing = missing_memory(holders, SIZES)
    assert missing["bf16"] > missing["int8"] > missing["int4"] == 28 * MB
    for megabytes, covered in ((28, True), (27, False)):
        assert (not gaps(settle([*holders, node("n", megabytes)], random.Random(0))[0])) == covered


@pytest.mark.parametrize("seed", range(150))
def test_from_any_state_nodes_stop_moving_and_cover_the_model_if_any_order_of_them_does(seed):
    rng, holders = random.Random(seed), []
    for name in "abcde"[: rng.randint(2, 5)]:
        holder = node(name, rng.randint(30, 130), only="bf16")
        share = Share(*rng.choice(holder.rooms["bf16"].ranges()), "bf16")
        holders.append(replace(holder, share=share, is_new=False, layers_per_s=rng.uniform(20, 400)))

    def reach(order):
        layer = 0
        for each in order:
            layer = each.rooms["bf16"].farthest(layer)
        return layer

    settled, _ = settle(holders, rng)
    assert (not gaps(settled)) == any(reach(order) == LAYERS for order in itertools.permutations(holders))
    assert all(each.rooms["bf16"].fits(*each.layers) for each in settled)
    assert bool(gaps(settled)) == (layer_rates(settled, LAYERS).min() == 0)
