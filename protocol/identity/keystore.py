"""Identities on disk, under `identities` in the state folder."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from filelock import FileLock, Timeout

from layerswarm.common.errors import LocalError, explaining_os_errors
from layerswarm.common.home import replacing
from layerswarm.protocol.identity.keys import Identity, short

_HEADER = b"layerswarm identity, format 1\n"  # PEM readers pass over text before the first block
_OTHER_HOME = "Choose another folder with --home."


class _Starts(msgspec.Struct):
    format: int
    starts: int


def client_identity(home: Path) -> Identity:
    """Return the lasting identity that all clients of this state folder share."""
    path = _folder(home) / "client.pem"
    with explaining_os_errors(_OTHER_HOME), FileLock(path.with_suffix(".lock")):
        return _load_or_create(path)


@contextmanager
def node_identity(home: Path) -> Iterator[Identity]:
    """Hold the first node identity that no running node holds, creating one if need be."""
    for slot in itertools.count():
        path = _folder(home) / f"node-{slot}.pem"
        with explaining_os_errors(_OTHER_HOME):
            try:
                held = FileLock(path.with_suffix(".lock"), timeout=0, thread_local=False).acquire()
            except Timeout:
                continue
        with held:
            with explaining_os_errors(_OTHER_HOME):
                identity = _load_or_create(path)
                starts = _count_start(path.with_suffix(".json"))
            yield replace(identity, starts=starts)
        return


def retire(identity: Identity) -> None:
    """Set a key aside, so that its place gets a new one. The file is kept, under another name."""
    assert identity.path is not None
    identity.path.replace(identity.path.with_suffix(f".retired-{short(identity.peer_id)}.pem"))


def _folder(home: Path) -> Path:
    folder = home / "identities"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LocalError(f"Cannot write to {home}: {error.strerror}. {_OTHER_HOME}") from None
    return folder


def _load_or_create(path: Path) -> Identity:
    if not path.exists():
        new = Identity(Ed25519PrivateKey.generate())
        pem = serialization.Encoding.PEM
        with replacing(path, is_durable=True) as file:
            file.write(_HEADER)
            file.write(new.key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
            file.write(new.certificate.public_bytes(pem))
    try:
        stored = path.read_bytes()
        key = serialization.load_pem_private_key(stored, password=None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey) or b"-----END CERTIFICATE-----" not in stored:
        raise LocalError(f"The identity {path} is damaged or unreadable. Restore it, or delete it to get a new one.")
    return Identity(key, path)


def _count_start(path: Path) -> int:
    try:
        starts = msgspec.json.decode(path.read_bytes(), type=_Starts).starts + 1
    except (FileNotFoundError, msgspec.DecodeError):
        starts = 1  # at worst, peers prefer our older offer until it expires
    with replacing(path) as file:
        file.write(msgspec.json.encode(_Starts(format=1, starts=starts)))
    return starts
