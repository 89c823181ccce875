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

import torch.distributed as dist

from lockstep.files import writing
from lockstep.messages import UsageError

SECRET_VARIABLE = "LOCKSTEP_SECRET"
MIN_SECRET_LENGTH = 16
_PREFIX = "lockstep-store-"


@contextmanager
def store_file() -> Iterator[str]:
    """Yield the name of a new private file for `meet_in`. It is deleted if the block raises."""
    with writing(Path(tempfile.gettempdir())):
        descriptor, name = tempfile.mkstemp(prefix=_PREFIX)
    os.close(descriptor)
    try:
        yield name
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise


def meet_in(name: str, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Return the store in this file, once all ranks have opened it."""
    # The name may have come from a stranger, so it may be a link, a pipe or another file of the user's.
    descriptor = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not Path(name).name.startswith(_PREFIX) or not _is_private(os.fstat(descriptor)):
        os.close(descriptor)
        raise UsageError(f"Rank {rank} was sent to {name!r}, which is not this run's. Choose another MASTER_PORT.")
    # On Linux the file can do without its name once it is open, so that no crash leaves it behind.
    can_unlink = sys.platform == "linux"
    store = dist.FileStore(f"/proc/self/fd/{descriptor}" if can_unlink else name)
    store.set(f"opened {rank}", "")
    store.wait([f"opened {other}" for other in range(size)], timeout)
    if can_unlink:
        Path(name).unlink(missing_ok=True)
    return store


def secret() -> bytes:
    """Return the user's secret: from the environment, or else from the home folder, which nodes usually share."""
    path = Path(os.path.expanduser("~/.lockstep-secret"))
    source = SECRET_VARIABLE
    value = os.environb.get(SECRET_VARIABLE.encode())
    if not value:
        source = str(path)
        value = _read_or_create_secret(path)
    if len(value) < MIN_SECRET_LENGTH:
        raise UsageError(f"{source} is too easy to guess. Give it {MIN_SECRET_LENGTH} random characters or more.")
    return value


def _read_or_create_secret(path: Path) -> bytes:
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as new, suppress(FileExistsError):
                new.write(os.urandom(32).hex().encode())
                os.link(new.name, path)  # so the file appears whole, and the first node's secret stays
        if not _is_private(path.stat()):
            raise UsageError(f"Others could read or change {path}. Delete it, and the next run makes a new one.")
        return path.read_bytes().strip()
    except OSError as error:
        raise UsageError(
            f"Cannot keep a secret in {path}: {error.strerror}. "
            f"Set {SECRET_VARIABLE} to the same random text on every node."
        ) from error


def _is_private(status: os.stat_result) -> bool:
    """Whether a file is this user's, and nobody else has any permission for it."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077
