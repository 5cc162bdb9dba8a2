import signal

import pytest


@pytest.fixture(autouse=True)
def children_hear_ctrl_c():
    """A shell's background job ignores SIGINT, and so would every command that it starts."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
