import errno
import os
import sys
from unittest import mock

import pytest

from layerswarm.common.errors import LocalError
from layerswarm.protocol.identity.keystore import client_identity, node_identity


def test_nodes_that_share_a_home_get_their_own_lasting_identities(tmp_path):
    with node_identity(tmp_path) as first, node_identity(tmp_path) as second:
        assert len({first.peer_id, second.peer_id, client_identity(tmp_path).peer_id}) == 3
    with node_identity(tmp_path) as again:
        assert (again.peer_id, again.starts) == (first.peer_id, first.starts + 1)
    assert client_identity(tmp_path).peer_id == client_identity(tmp_path).peer_id


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no mode bits")
def test_only_its_owner_can_read_a_key(tmp_path):
    assert client_identity(tmp_path).path.stat().st_mode & 0o777 == 0o600


def test_a_damaged_identity_is_named_and_left_alone(tmp_path):
    path = client_identity(tmp_path).path
    path.write_bytes(damaged := path.read_bytes()[:200])
    with pytest.raises(LocalError, match=r"client\.pem is damaged"):
        client_identity(tmp_path)
    assert path.read_bytes() == damaged


def test_a_new_key_is_on_the_disk_before_it_gets_its_name(tmp_path, monkeypatch):
    flushed = []

    def note_flush(descriptor):
        flushed.append((os.fstat(descriptor).st_size, list(tmp_path.rglob("client.pem"))))

    monkeypatch.setattr(os, "fsync", note_flush)
    path = client_identity(tmp_path).path
    assert flushed == [(path.stat().st_size, [])]


def test_a_disk_that_cannot_be_flushed_is_used_but_one_that_fails_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.EIO, "Input/output error")))
    with pytest.raises(LocalError, match=r"Cannot write .*client\.pem"):
        client_identity(tmp_path)
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.EINVAL, "Invalid argument")))
    assert client_identity(tmp_path).path.exists()
