"""A private swarm's key: its file, and the proofs with which two peers show each other that they hold it."""

import hmac
import os
import re
import secrets
from pathlib import Path

from layerswarm.common.errors import LocalError, SecretError, explain_os_error
from layerswarm.common.system.files import create_private, flush_to_disk
from layerswarm.protocol import codec
from layerswarm.protocol.messages import Message, Proof, Refusal
from layerswarm.protocol.transport.network import Pipe

_PREFIX = "layerswarm-secret-"
_FORMAT = "1"
_MAX_FILE_CHARACTERS = 4096


def write_new_secret(path: Path) -> None:
    is_ours = False
    try:
        with open(create_private(path), "w", encoding="utf-8") as file:
            is_ours = True
            file.write(f"{_PREFIX}{_FORMAT}:{secrets.token_hex(32)}\n")
            flush_to_disk(file)
    except FileExistsError:
        raise LocalError(f"{path} exists, and a secret is never overwritten. Choose another name.") from None
    except OSError as error:
        if is_ours:
            path.unlink()  # or the next try would find half a secret in its way
        raise LocalError(f"Cannot write {path}: {explain_os_error(error)}") from None


def read_secret(file_name: str | os.PathLike[str] | None) -> bytes | None:
    if file_name is None:
        return None
    if not isinstance(file_name, str | os.PathLike):
        raise LocalError(f"secret_file must be the name of a file, not {type(file_name).__name__}.")
    if os.fspath(file_name).startswith(f"{_PREFIX}{_FORMAT}:"):
        raise LocalError("--secret-file takes the name of a file. Save the secret's line in one, and name that.")
    path = Path(os.path.expanduser(file_name))
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = "".join(file.read(_MAX_FILE_CHARACTERS).split())  # mail programs wrap and indent the line
    except OSError as error:
        raise LocalError(f"Cannot read the secret {path}: {error.strerror}.") from None
    except UnicodeError:
        raise LocalError(f"The secret {path} is not UTF-8 text. Copy the file again, or save it as UTF-8.") from None
    match = re.fullmatch(rf"{_PREFIX}([0-9]+):(.*)", text)
    if match is None:
        raise LocalError(f"{path} is not a layerswarm secret. Make one with: layerswarm secret FILE")
    version, digits = match.groups()
    if version != _FORMAT:
        raise LocalError(f"The secret {path} has format {version}, which needs a later release of layerswarm.")
    if not re.fullmatch("[0-9a-fA-F]{64}", digits):
        raise LocalError(f"The secret {path} is cut short or altered: it needs 64 hex digits. Copy it again.")
    return bytes.fromhex(digits)


def _proof(secret: bytes, role: str, dialer: str, listener: str) -> Proof:
    """An id is the hash of a public key, so a proof is of no use on a link between any other keys."""
    return Proof(hmac.digest(secret, f"layerswarm proof 1\0{role}\0{dialer}\0{listener}".encode(), "sha256"))


def _is_proof(message: Message | None, expected: Proof) -> bool:
    return isinstance(message, Proof) and hmac.compare_digest(message.mac, expected.mac)


async def prove_as_dialer(pipe: Pipe, secret: bytes, own_id: str) -> None:
    ours = _proof(secret, "dialer", own_id, pipe.peer_id)
    await pipe.send(codec.encode(ours, request=1))
    reply = codec.decode(await pipe.receive()).message
    if isinstance(reply, Refusal) and not reply.wants_secret:
        raise SecretError("is in an open swarm, and this program was given a secret")
    if not _is_proof(reply, _proof(secret, "listener", own_id, pipe.peer_id)):
        raise SecretError("holds another secret than this program's --secret-file")


async def prove_as_listener(pipe: Pipe, secret: bytes, own_id: str) -> None:
    """The dialer goes first, so that a stranger gets nothing that depends on the secret."""
    message, request, _ = codec.decode(await pipe.receive())
    if not _is_proof(message, _proof(secret, "dialer", pipe.peer_id, own_id)):
        refusal = Refusal("this swarm is private", wants_secret=True)
        await pipe.send(codec.encode(refusal, reply_to=request))
        raise SecretError("does not hold the secret")
    ours = _proof(secret, "listener", pipe.peer_id, own_id)
    await pipe.send(codec.encode(ours, reply_to=request))
