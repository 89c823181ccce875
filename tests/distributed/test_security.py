"""What a stranger could do to a run that the test has started itself."""

import os
import pickle
import stat
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from harness import on, start_ranks

from lockstep.distributed import group, pickling, security
from lockstep.messages import UsageError


class Marker:
    """Leaves a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_only_a_whole_message_with_the_right_key_is_unpickled(tmp_path):
    marker = Marker(tmp_path / "loaded")
    signed = bytes(pickling.dumps(marker, b"ours"))
    for forged in (b"", pickle.dumps(marker), pickling.dumps(marker, b"theirs"), signed[:-1], b"\0" + signed[1:]):
        with pytest.raises(UsageError, match="not signed"):
            pickling.loads(forged, b"ours")
    assert not marker.path.exists()
    pickling.loads(signed, b"ours")
    assert marker.path.exists()


@pytest.mark.slow
def test_a_stranger_in_a_ranks_place_gets_nothing_loaded(tmp_path):
    def run(_make_trainer):
        ranks = group.current
        if ranks.rank == 1:
            ranks.key = b""  # it has the connection, and all else but the key
        ranks.all_gather_object("anything", Marker(tmp_path / "loaded"))

    start_ranks(2, run, tmp_path).refuses("not signed")
    assert not (tmp_path / "loaded").exists()


@pytest.mark.slow
def test_one_commands_ranks_share_a_new_key_through_a_store_that_has_no_port_and_no_name(tmp_path):
    def run(_make_trainer):
        store = group.current.store.underlying_store
        group.current.barrier("all have met")
        status = os.stat(store.path)
        ports = psutil.Process(os.getppid()).net_connections()
        return group.current.key, (type(store), stat.S_IMODE(status.st_mode), status.st_nlink, ports)

    (key, found), (same, _) = on("ddp2", run)
    assert found == (dist.FileStore, 0o600, 0, [])
    assert len(key) >= 32 and key == same != on("ddp2", run)[0][0]


@pytest.mark.parametrize("flaw", ["others may write", "another's", "no store"])
def test_a_rank_does_not_follow_a_stranger_to_a_file(flaw, tmp_path, monkeypatch):
    path = tmp_path / ("thesis.tex" if flaw == "no store" else "lockstep-store-x")
    path.touch()
    path.chmod(0o666 if flaw == "others may write" else 0o600)
    if flaw == "another's":
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    with pytest.raises(UsageError, match="not this run's"):
        security.meet_in(str(path), 0, 1, timedelta(seconds=1))
    assert path.read_bytes() == b""


def test_nodes_that_share_a_home_share_a_private_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("LOCKSTEP_SECRET")
    assert len(security.secret()) == 64 and security.secret() == security.secret()
    [file] = tmp_path.iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.chmod(0o644)
    with pytest.raises(UsageError, match="Others could read"):
        security.secret()
    monkeypatch.setenv("HOME", str(tmp_path / "missing"))
    with pytest.raises(UsageError, match="Set LOCKSTEP_SECRET"):
        security.secret()
    monkeypatch.setenv("LOCKSTEP_SECRET", "short")
    with pytest.raises(UsageError, match="too easy to guess"):
        security.secret()
