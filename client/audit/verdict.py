"""Comparing what two routes say of the same tokens. It is pure."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from layerswarm.client.session.request import Claim
from layerswarm.protocol.seals import output_digest
from layerswarm.routing.route import Hop, Route
from layerswarm.routing.verifiability import are_twins, is_sealed

Grade = Literal["exact", "rough", "none", "disputed"]
WITNESS_TOPS = 8  # so many alternatives a witness gives at least, among which a claimed token is looked up
WINDOW = 64  # tokens that a rough check looks at together
_LARGEST_ERROR = 5.0


class Tolerance(NamedTuple):
    """Of n tokens, the errors in their log-probabilities may add up to `slack + n * rate`; likewise other choices."""

    error_slack: float
    error_rate: float
    choice_slack: float
    choice_rate: float
    tie: float  # another choice does not count if the witness finds both this close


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
        if not all(are_twins(hop.server.offer, o.server.offer) for o in others) or (is_narrow and len(others) > 1):
            return index
    return len(route)


def word_on(claim: Claim, index: int, speaker: Claim) -> object:
    """Return what `speaker` says that a hop of the claim's route gives. For the last hop, that includes its result."""
    digest = output_digest(speaker.seals, speaker.route.index(stand_ins(claim.route[index], speaker.route)[-1]))
    if index < len(claim.route) - 1:
        return digest
    return digest, speaker.token, speaker.logprob, speaker.top[: len(claim.top)]


def first_difference(claim: Claim, other: Claim, hops: int) -> int | None:
    return next((i for i in range(hops) if word_on(claim, i, claim) != word_on(claim, i, other)), None)


def tolerance_between(route: Route, other: Route) -> Tolerance:
    return COARSE if any(hop.precision == "int4" for hop in (*route, *other)) else FINE


def strain(pairs: Sequence[tuple[Claim, Claim]], tolerance: Tolerance) -> float:
    """Return the share of the tolerance that claims use up, beside a witness's. Above 1, they do not fit."""
    errors, choices = 0.0, 0
    for claim, witness in pairs:
        likeliest = dict(witness.top) | {witness.token: witness.logprob}
        # A token that the witness does not list is at most as likely as the last that it does.
        found = likeliest.get(claim.token, min(claim.logprob, witness.top[-1][1] if witness.top else -math.inf))
        errors += min(abs(found - claim.logprob), _LARGEST_ERROR)
        choices += claim.token != witness.token and abs(found - witness.logprob) > tolerance.tie
    return max(
        errors / (tolerance.error_slack + len(pairs) * tolerance.error_rate),
        choices / (tolerance.choice_slack + len(pairs) * tolerance.choice_rate),
    )
