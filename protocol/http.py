"""Serving an aiohttp application, for links, for the gateway and for metrics."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from layerswarm.protocol.address import Address
from layerswarm.protocol.errors import LocalError

_SHUTDOWN_S = 0.2


def reason_for(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or str(error)


@asynccontextmanager
async def serve_http(application: web.Application, listen: Address, flag: str, **options: Any) -> AsyncIterator[int]:
    """Yield the port. A handler is cancelled when its caller leaves, and no request is logged."""
    quiet = logging.getLogger(__name__)  # aiohttp logs a traceback for any garbage on the port
    quiet.setLevel(logging.CRITICAL)
    settings: dict[str, Any] = {"handler_cancellation": True} | options
    runner = web.AppRunner(application, access_log=None, logger=quiet, shutdown_timeout=_SHUTDOWN_S, **settings)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, listen.host, listen.port, backlog=1024).start()
        except (OSError, UnicodeError) as error:
            reason = reason_for(error) if isinstance(error, OSError) else "not a host name"
            raise LocalError(f"Cannot listen on {listen}: {reason}. Choose another address with {flag}.") from None
        yield int(runner.addresses[0][1])
    finally:
        await runner.cleanup()
