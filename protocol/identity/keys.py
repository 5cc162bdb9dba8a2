"""Ed25519 identities: keys, the ids derived from them, and signatures."""

import datetime
import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from layerswarm.common.errors import PeerError


def peer_id_of(public_key: bytes) -> str:
    return hashlib.sha256(public_key).hexdigest()


def short(peer_id: str) -> str:
    """Return the part of an id that is shown to people."""
    return peer_id[:8]


def is_signed_by(public_key: bytes, signature: bytes, payload: bytes) -> bool:
    try:
        VerifyKey(public_key).verify(payload, signature)
    except CryptoError:
        return False
    return True


def peer_id_of_certificate(der: bytes) -> str:
    try:
        key = x509.load_der_x509_certificate(der).public_key()
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise PeerError("sent a damaged certificate") from None
    if not isinstance(key, Ed25519PublicKey):
        raise PeerError("sent a certificate whose key is not Ed25519")
    return peer_id_of(key.public_bytes_raw())


@dataclass(frozen=True)
class Identity:
    """A peer's key pair, with the id and the TLS certificate that follow from it."""

    key: Ed25519PrivateKey
    path: Path | None = None  # the file with key and certificate; `ssl` loads keys from files only
    starts: int = 0  # how often a node has started with this key

    @cached_property
    def public_key(self) -> bytes:
        return self.key.public_key().public_bytes_raw()

    @cached_property
    def peer_id(self) -> str:
        return peer_id_of(self.public_key)

    @cached_property
    def _signer(self) -> SigningKey:
        return SigningKey(self.key.private_bytes_raw())  # libsodium is three times as fast, and every step is signed

    def sign(self, payload: bytes) -> bytes:
        return self._signer.sign(payload).signature

    @cached_property
    def certificate(self) -> x509.Certificate:
        """A self-signed certificate that depends on the key alone, and that no wrong clock finds expired."""
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, self.peer_id)])
        builder = x509.CertificateBuilder(
            issuer_name=name,
            subject_name=name,
            public_key=self.key.public_key(),
            serial_number=1,
            not_valid_before=datetime.datetime(1970, 1, 1),
            not_valid_after=datetime.datetime(2999, 1, 1),
        )
        return builder.sign(self.key, None)
