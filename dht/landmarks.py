"""Whether a bootstrap address belongs to a swarm that we remember. It does no I/O.

A swarm has no name, so it is known by its landmarks: the bootstrap addresses that led into it, and its peers' own.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from layerswarm.common.errors import LocalError
from layerswarm.protocol.messages import Contact
from layerswarm.protocol.transport.address import Address, direct_only


def parse_landmarks(texts: Iterable[str]) -> list[Address]:
    landmarks = []
    for text in texts:
        with suppress(LocalError):
            landmarks.append(Address.parse(text))
    return landmarks


def landmarks_of(contacts: Iterable[Contact]) -> list[Address]:
    return [
        replace(address, peer_id=contact.peer_id)
        for contact in contacts
        for address in parse_landmarks(direct_only(contact.addresses))
    ]


def is_landmark(address: Address, landmarks: Sequence[Address]) -> bool:
    """An id decides, wherever its peer is now. Another id at a known place is another peer."""
    if address.peer_id is not None and any(each.peer_id == address.peer_id for each in landmarks):
        return True
    seen_there = {each.peer_id for each in landmarks if each.endpoint == address.endpoint}
    return bool(seen_there) if address.peer_id is None else seen_there == {None}
