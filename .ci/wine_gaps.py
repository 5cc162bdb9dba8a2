"""Stands in for what Windows has and Wine 8 lacks. The Python under Wine loads it as its `sitecustomize`."""

import ctypes
import os
import socket

_look_up = ctypes.CDLL.__getitem__


def _look_up_or_fail_later(library, name):
    """proclimits binds this function when it is imported, and calls it only inside a job with a memory limit."""
    if name == "GetProcessInformation":
        return lambda *_: 0
    return _look_up(library, name)


ctypes.CDLL.__getitem__ = _look_up_or_fail_later


def _refuse_link(*_, **__):
    """Wine makes no symbolic link, and reports success. Windows gives this error unless it is in developer mode."""
    raise OSError(None, "A required privilege is not held by the client", None, 1314)


os.symlink = _refuse_link

# Wine refuses these options. Python leaves them out on a Windows that lacks them, so Anthropic's client can do without.
for _option in ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"):
    vars(socket).pop(_option, None)
