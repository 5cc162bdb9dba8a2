"""Comparing what two routes say of the same tokens. It is pure."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from layerswarm.client.session.request import Claim
from layerswarm.protocol.seals import output_digest
from layerswarm.routing.route import Hop, Route
from layerswarm.routing.verifiability import can_verify_exactly, is_sealed

Grade = Literal["exact", "rough", "none", "disputed"]
WITNESS_TOPS = 8  # so many alternatives a verifier gives at least, among which a claimed token is looked up
WINDOW = 64  # tokens that a rough check looks at together
_LARGEST_ERROR = 5.0


class Tolerance(NamedTuple):
    """Of n tokens, the errors in their log-probabilities may add up to `slack + n * rate`; likewise other choices."""

    error_slack: float
    error_rate: float
    choice_slack: float
    choice_rate: float
    tie: float  # another choice does not count if the verifier finds both this close


# `python -m benchmarks tolerance` measures how much of these honest nodes use.
FINE = Tolerance(5.0, 0.3, 5.0, 0.25, 0.4)
COARSE = Tolerance(10.0, 0.9, 6.0, 0.45, 0.75)  # with `int4` on either side


def stand_ins(hop: Hop, other: Route) -> Route:
    """Return the hops of a route with the same cuts, and perhaps more, that hold this hop's layers."""
    return tuple(each for each in other if hop.layers[0] <= each.layers[0] < hop.layers[1])


def exact_hops(route: Route, other: Route, is_narrow: bool) -> int:
    """Return how many leading hops must agree bit for bit with another route. On the int8 wire, every cut shows."""
    if not is_sealed(route) or not is_sealed(other):
        return 0
    for index, hop in enumerate(route):
        others = stand_ins(hop, other)
        are_alike = all(can_verify_exactly(hop.server.offer, each.server.offer) for each in others)
        if not are_alike or (is_narrow and len(others) > 1):
            return index
    return len(route)


def word_on(claim: Claim, index: int, speaker: Claim) -> object:
    """Return what `speaker` says that a hop of the claim's route gives. For the last hop, that includes its result."""
    last_stand_in = stand_ins(claim.route[index], speaker.route)[-1]
    digest = output_digest(speaker.seals, speaker.route.index(last_stand_in))
    if index < len(claim.route) - 1:
        return digest
    return digest, speaker.token, speaker.logprob, speaker.top[: len(claim.top)]


def first_difference(claim: Claim, other: Claim, hops: int) -> int | None:
    """Return the first of so many leading hops on which the two differ."""
    for index in range(hops):
        if word_on(claim, index, claim) != word_on(claim, index, other):
            return index
    return None


def tolerance_between(route: Route, other: Route) -> Tolerance:
    return COARSE if any(hop.precision == "int4" for hop in (*route, *other)) else FINE


def strain(pairs: Sequence[tuple[Claim, Claim]], tolerance: Tolerance) -> float:
    """Return the share of the tolerance that claims use up, beside a verifier's. Above 1, they do not fit."""
    errors = 0.0
    choices = 0
    for claim, verified in pairs:
        likeliest = dict(verified.top) | {verified.token: verified.logprob}
        # A token that the verifier does not list is at most as likely as the last that it does.
        least_listed = verified.top[-1][1] if verified.top else -math.inf
        found = likeliest.get(claim.token, min(claim.logprob, least_listed))
        errors += min(abs(found - claim.logprob), _LARGEST_ERROR)
        if claim.token != verified.token and abs(found - verified.logprob) > tolerance.tie:
            choices += 1
    return max(
        errors / (tolerance.error_slack + len(pairs) * tolerance.error_rate),
        choices / (tolerance.choice_slack + len(pairs) * tolerance.choice_rate),
    )
