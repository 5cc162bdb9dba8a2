"""TLS 1.3 between two identities, with length-prefixed messages inside, and no I/O."""

import ssl
from collections.abc import Iterable
from typing import Annotated, cast

import msgspec
from cryptography.hazmat.primitives.serialization import Encoding

from layerswarm.common.errors import PeerError, VersionError
from layerswarm.protocol import messages
from layerswarm.protocol.codec import decode_as
from layerswarm.protocol.identity.keys import Identity, peer_id_of_certificate

_PREFIX_BYTES = 4
_RECORD_BYTES = 1 << 14  # the most that TLS puts in a record, and so that one read returns


class _Version(msgspec.Struct):
    """The one field that every version's greeting has."""

    version: int


class _Greeting(_Version):
    certificate: Annotated[bytes, msgspec.Meta(max_length=1024)]


def greeting(identity: Identity) -> bytes:
    """Return what each side sends in the clear, since `ssl` can verify only a certificate that it already has."""
    certificate = identity.certificate.public_bytes(Encoding.DER)
    return msgspec.msgpack.encode(_Greeting(messages.PROTOCOL_VERSION, certificate))


class Tunnel:
    """One side of a TLS session. Its owner moves the ciphertext, with `feed` and `take_ciphertext`."""

    def __init__(self, identity: Identity, peer_greeting: bytes, *, listening: bool) -> None:
        version = decode_as(_Version, peer_greeting).version
        if version != messages.PROTOCOL_VERSION:
            raise VersionError(
                f"speaks protocol version {version}, and this program speaks version {messages.PROTOCOL_VERSION}; "
                "upgrade the older one"
            )
        self._certificate = decode_as(_Greeting, peer_greeting).certificate
        self.peer_id = peer_id_of_certificate(self._certificate)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if listening else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        if listening:
            context.num_tickets = 0
        context.load_cert_chain(str(identity.path))
        try:
            context.load_verify_locations(cadata=self._certificate)
        except ssl.SSLError:
            raise PeerError("sent a damaged certificate") from None
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=listening)
        self._plaintext = bytearray()

    def feed(self, ciphertext: bytes) -> None:
        self._incoming.write(ciphertext)

    def take_ciphertext(self) -> bytes:
        return self._outgoing.read()

    def shake_hands(self) -> bool:
        """Advance the handshake, and say whether it is complete."""
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        except ssl.SSLError as error:
            raise PeerError(f"failed the TLS handshake ({error.reason})") from None
        # Trusting a certificate also admits those that it signed, so pin it.
        if self._tls.getpeercert(binary_form=True) != self._certificate:
            raise PeerError("used another certificate than it announced")
        return True

    def write(self, payloads: Iterable[bytes]) -> None:
        frames = (len(payload).to_bytes(_PREFIX_BYTES, "big") + payload for payload in payloads)
        try:
            self._tls.write(b"".join(frames))
        except ssl.SSLError as error:
            raise PeerError(f"broke the encrypted link ({error.reason})") from None

    def read(self) -> bytes | None:
        """Return the next message, or None if more ciphertext is needed."""
        try:
            while self._incoming.pending:
                # `ssl` would shrink a buffer of its own, which leaves gaps in the heap; see read_buffer.py.
                record = bytearray(_RECORD_BYTES)
                count = cast(int, self._tls.read(_RECORD_BYTES, record))
                if not count:
                    break
                self._plaintext += memoryview(record)[:count]
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            raise PeerError(f"broke the encrypted link ({error.reason})") from None
        if self._incoming.pending:
            raise PeerError("ended the encrypted link")
        if len(self._plaintext) < _PREFIX_BYTES:
            return None
        size = int.from_bytes(self._plaintext[:_PREFIX_BYTES], "big")
        if size > messages.MAX_MESSAGE_BYTES:
            raise PeerError(f"declared a message of {size} bytes; the limit is {messages.MAX_MESSAGE_BYTES}")
        end = _PREFIX_BYTES + size
        if len(self._plaintext) < end:
            return None
        payload = bytes(self._plaintext[_PREFIX_BYTES:end])
        del self._plaintext[:end]
        return payload

    @property
    def buffered_bytes(self) -> int:
        return len(self._plaintext)

    @property
    def in_mid_message(self) -> bool:
        return bool(self._plaintext)
