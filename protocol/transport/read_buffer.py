"""Reading sockets into a buffer that lasts.

asyncio allocates 256 KiB for each read, and shrinks that to what came. glibc later gives the small chunk to an object
that may live long, and the gap behind it is just too short for the next read. So a busy node's heap would keep growing.
"""

import asyncio
from typing import cast

_SIZE_BYTES = 256 << 10


class ReadBuffer:
    """Connections on one event loop can share it, since the loop fills it and hands on a copy in one step."""

    def __init__(self) -> None:
        self._view = memoryview(bytearray(_SIZE_BYTES))

    def use_for(self, transport: asyncio.BaseTransport | None) -> None:
        """The transport's protocol must have had its `connection_made`."""
        if transport is not None and not transport.is_closing():
            protocol = cast(asyncio.Protocol, transport.get_protocol())
            transport.set_protocol(_BufferedProtocol(protocol, self._view))


class _BufferedProtocol(asyncio.BufferedProtocol):
    def __init__(self, inner: asyncio.Protocol, view: memoryview) -> None:
        self._inner = inner
        self._view = view

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._view

    def buffer_updated(self, nbytes: int) -> None:
        self._inner.data_received(bytes(self._view[:nbytes]))

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
