"""Marks for tests that need what only some systems have. Each says what that is, so that a list of skips does."""

import ctypes
import sys

import pytest

IS_WINE = sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows has this")


def needs_linux(what):
    return pytest.mark.skipif(sys.platform != "linux", reason=f"needs Linux's {what}")


def needs_unix(what):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"needs Unix's {what}")


def wine_gap(reason):
    """Skip a test under Wine, but not on Windows itself."""
    return pytest.mark.skipif(IS_WINE, reason=f"Wine {reason}")


lists_connections = wine_gap("is too slow at listing a process's connections")
