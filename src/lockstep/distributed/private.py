"""Keeps other users of the machine and the network out of a run.

Note [Strangers]
Ranks unpickle what they exchange, and anyone who can reach a port can connect to gloo or write to a TCP store. So each
message is signed with the job's key, and one with a wrong signature is never unpickled. The key comes from:

- One machine: a random value in a store that is a file, which only this user can open. The backends look up each
  other's addresses there too, so nobody can get between them.
- Several machines: the user's `secret`, with a random value that is new for each job.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lockstep.files import writing
from lockstep.messages import UsageError

VARIABLE, SHORTEST = "LOCKSTEP_SECRET", 16
_PREFIX = "lockstep-store-"


@contextmanager
def store_file() -> Iterator[str]:
    """A new file for `meet_in`."""
    with writing(Path(tempfile.gettempdir())):
        descriptor, name = tempfile.mkstemp(prefix=_PREFIX)
    os.close(descriptor)
    try:
        yield name
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise


def meet_in(name: str, rank: int, size: int, timeout: timedelta) -> Any:
    """The store in this file, once all ranks have opened it. The name may have come from a stranger."""
    descriptor = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not Path(name).name.startswith(_PREFIX) or not _is_private(os.fstat(descriptor)):
        os.close(descriptor)
        raise UsageError(f"Rank {rank} was sent to {name!r}, which is not this run's. Choose another MASTER_PORT.")
    nameless = sys.platform == "linux"  # where a file can do without its name, so that no crash leaves it behind
    store = dist.FileStore(f"/proc/self/fd/{descriptor}" if nameless else name)
    store.set(f"opened {rank}", "")
    store.wait([f"opened {each}" for each in range(size)], timeout)
    if nameless:
        Path(name).unlink(missing_ok=True)
    return store


def secret() -> bytes:
    """From the environment, or else from the home folder, which a cluster's nodes usually share."""
    path = Path(os.path.expanduser("~/.lockstep-secret"))
    value = os.environb.get(VARIABLE.encode()) or _kept_in(path)
    if len(value) < SHORTEST:
        where = VARIABLE if os.environ.get(VARIABLE) else path
        raise UsageError(f"{where} is too easy to guess. Give it {SHORTEST} random characters or more.")
    return value


def _kept_in(path: Path) -> bytes:
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as new, suppress(FileExistsError):
                new.write(os.urandom(32).hex().encode())
                os.link(new.name, path)  # whole at once, and the first node's stays
        if not _is_private(path.stat()):
            raise UsageError(f"Others could read or change {path}. Delete it, and the next run makes a new one.")
        return path.read_bytes().strip()
    except OSError as error:
        raise UsageError(
            f"Cannot keep a secret in {path}: {error.strerror}. Set {VARIABLE} to the same random text on every node."
        ) from error


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077
