"""Which sessions are preempted when a node's cache is full. It is pure."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Tenancy(NamedTuple):
    """The terms on which a node holds sessions."""

    sessions: int
    sessions_per_client: int
    among_strangers: bool  # so room and compute are shared out by client


class Tenant(NamedTuple):
    """What preemption knows of one session."""

    client: str
    size_bytes: int
    born_at: float  # when its stream began, by its client's word
    admitted_at: float  # when it came to this node
    is_paused: bool = False  # nobody is reading it
    is_idle: bool = False  # it has had nothing to compute for long


def choose_who_yields(
    others: Sequence[Tenant], claimant: Tenant, capacity_bytes: int, *, is_running: bool, among_strangers: bool
) -> list[int] | None:
    """Return the indices of those that must go for the claimant to have its size, or None if it cannot.

    A running stream displaces paused ones, and then younger ones. Among strangers, a client that holds more also gives
    way to one that holds less, and a client's word on its age counts only within its fair share.
    """
    held = Counter[str]()
    for tenant in (*others, claimant):
        held[tenant.client] += tenant.size_bytes
    lacking = held.total() - capacity_bytes
    is_modest = held[claimant.client] <= capacity_bytes / len(held)
    is_alone = held[claimant.client] == claimant.size_bytes

    def is_greedier(tenant: Tenant) -> bool:
        own = held[claimant.client]
        squats = tenant.is_idle and held[tenant.client] > own
        return among_strangers and (held[tenant.client] - tenant.size_bytes >= own or squats)

    def yields(tenant: Tenant) -> bool:
        if is_greedier(tenant) or (is_running and tenant.is_paused):
            return True
        if among_strangers and tenant.client != claimant.client and not is_modest:
            return is_running and is_alone and tenant.admitted_at > claimant.admitted_at
        return is_running and tenant.born_at > claimant.born_at

    def order(index: int) -> tuple[bool, bool, float]:
        tenant = others[index]
        return not tenant.is_paused, not is_greedier(tenant), -tenant.born_at

    chosen = []
    for index in sorted(range(len(others)), key=order):
        tenant = others[index]
        if lacking > 0 and yields(tenant):
            chosen.append(index)
            lacking -= tenant.size_bytes
            held[tenant.client] -= tenant.size_bytes
    return chosen if lacking <= 0 else None
