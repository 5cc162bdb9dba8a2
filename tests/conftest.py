import logging
import os

import pytest

from layerswarm.sim_net.processes import LocalSwarm
from support import checkpoints


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """No test touches the user's own state folder, or the network that this machine is on."""
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("LAYERSWARM_")]:
            patch.delenv(name)
        patch.setenv("LAYERSWARM_HOME", str(folder))
        patch.setenv("LAYERSWARM_NO_MDNS", "1")  # multicast is for network namespaces only
        patch.setenv("LAYERSWARM_NO_PORT_MAP", "1")
        patch.setenv("LAYERSWARM_DEVICE", "cpu")
        patch.setenv("LAYERSWARM_AUDIT", "0")  # which streams are audited is a matter of chance
        yield folder


@pytest.fixture(autouse=True)
def no_crash_is_logged(caplog):
    """Background tasks log their bugs and go on, which would hide them from a test."""
    yield
    crashes = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert not [record.getMessage() for record in crashes]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama of six layers, in several files."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    return checkpoints.save(checkpoints.random_model().bfloat16(), folder, max_shard_size="400KB")


@pytest.fixture
def local(tiny, home):
    with LocalSwarm(tiny, home / "cache") as swarm:
        yield swarm
