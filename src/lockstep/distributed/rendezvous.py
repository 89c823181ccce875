"""How the ranks find each other at the start, without waiting for ever for one that will not come.

Note [Rendezvous]
The backends get a timeout of days, so that it is the watchdog that names a stall. But the run's watchdog needs
the ranks to have met, so every stage before that has a deadline of its own:

1. The ranks meet at a store, and wait there until all have come (`JOIN_TIMEOUT`). On one machine it is a private
   file, whose name they get from their launcher or from a TCP store. See Note [Strangers].
2. On several machines, a throwaway gloo group shows that they can reach each other (`CONNECT_TIMEOUT`).
3. The real groups are made, and a first all-reduce has NCCL connect, which it otherwise puts off (`BACKEND_START`).
"""

import atexit
import os
import socket
import sys
import threading
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lockstep.distributed import debugger, group, private, processes
from lockstep.distributed.group import BACKEND_TIMEOUT, Group
from lockstep.distributed.watchdog import Watchdog
from lockstep.messages import UsageError, notice, silence_notices

JOIN_TIMEOUT = timedelta(minutes=10)
CONNECT_TIMEOUT = timedelta(seconds=20)  # once all ranks have met
BACKEND_START = timedelta(minutes=3)  # NCCL explores every node's hardware first


def join(rank: int, size: int, address: str, port: int, backend: str, one_machine: bool, file: str = "") -> Group:
    """Meet the other ranks, once per process: in a launcher's private `file`, or else at the address."""
    if size == 1 or group.current.size > 1:
        return group.current
    if one_machine:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
    try:
        if file:
            store = private.meet_in(file, rank, size, JOIN_TIMEOUT)
        else:
            store = _meet(_store(rank, size, address, port, one_machine), rank, size)
            store = _withdraw(store, rank, size) if one_machine else store
    except (RuntimeError, OSError) as error:
        raise UsageError(
            f"Rank {rank} of {size} could not meet the others at {file or f'{address}:{port}'} "
            f"({str(error).splitlines()[0]}). "
            "Check that every node was started, and that MASTER_ADDR and MASTER_PORT are reachable and free."
        ) from error
    # See Note [Strangers].
    key = (b"" if one_machine else private.secret()) + store.compare_set("key", "", os.urandom(32).hex())
    _trial = one_machine or _try_network(store, rank, size)  # open until every rank is done with it
    watchdog = Watchdog(Group(), BACKEND_START.total_seconds())
    with watchdog.watching("the start of the backend"), processes.patient_threads():
        if not dist.is_initialized():
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=BACKEND_TIMEOUT)
            if backend == "nccl" and not processes.supervised:  # a worker ends without running destructors
                atexit.register(_leave)
        group.current = Group(rank, size, dist.PrefixStore("lockstep", store), key)
    silence_notices(rank > 0)
    debugger.install(rank)
    if backend == "nccl":
        _avoid_hidden_gpus(group.current)
    _connect(group.current, torch.device(f"cuda:{torch.cuda.current_device()}" if backend == "nccl" else "cpu"))
    return group.current


def _store(rank: int, size: int, address: str, port: int, one_machine: bool) -> Any:
    if dist.is_torchelastic_launched():
        return next(dist.rendezvous("env://", rank, size, timeout=JOIN_TIMEOUT))[0]
    address = "127.0.0.1" if one_machine else address
    # Left to itself, a store listens on every interface.
    listener = socket.create_server((address, port)).detach() if one_machine and rank == 0 else None
    return dist.TCPStore(address, port, size, rank == 0, JOIN_TIMEOUT, False, master_listen_fd=listener)


def _meet(store: Any, rank: int, size: int) -> Any:
    """Wait for all ranks here, since the backend would wait for days. Returns a fresh part of the store.

    torchrun keeps its store over restarts, and nodes count those differently. So rank 0 names the part, in answer
    to a ticket that no earlier start has used.
    """
    if (other := int(store.compare_set(_for_these_nodes("size"), "", str(size)))) != size:
        problem = f"The nodes have different numbers of devices, for {other} ranks or {size}."
        store.set(_for_these_nodes("refusal"), f"{problem} Give every node as many GPUs, and the same trainer.gpus.")
    ticket, part = uuid.uuid4().hex, None
    store.set(f"ticket {rank}", ticket)
    deadline = time.monotonic() + JOIN_TIMEOUT.total_seconds()
    while part is None or part.add("present", 0) < size:
        if store.check([refusal := _for_these_nodes("refusal")]):
            raise UsageError(store.get(refusal).decode())
        if time.monotonic() > deadline:
            raise TimeoutError(f"some were still missing after {JOIN_TIMEOUT}")
        for key in (f"ticket {each}" for each in range(size) if rank == 0):
            if store.check([key]):
                store.set(store.get(key).decode(), ticket)
        if part is None and store.check([ticket]):
            part = dist.PrefixStore(store.get(ticket).decode(), store)
            part.add("present", 1)
        time.sleep(0.02)
    return part


def _for_these_nodes(key: str) -> str:
    """A key that stops counting when torchrun goes on with more or fewer nodes."""
    return f"{key} {os.environ.get('GROUP_WORLD_SIZE')}"


def _withdraw(public: Any, rank: int, size: int) -> Any:
    """From a store that every user of the machine can reach to a private one."""
    if rank > 0:
        return private.meet_in(public.get("private").decode(), rank, size, CONNECT_TIMEOUT)
    with private.store_file() as file:
        public.set("private", file)
        return private.meet_in(file, rank, size, CONNECT_TIMEOUT)


def _try_network(store: Any, rank: int, size: int) -> Any:
    """With a short timeout: a rank that the others cannot reach would wait for them until the backend's."""
    try:
        trial: Any = dist.ProcessGroupGloo(dist.PrefixStore("trial", store), rank, size, CONNECT_TIMEOUT)
        trial.barrier().wait()
        return trial
    except RuntimeError as error:
        raise UsageError(
            f"Rank {rank} met the others but cannot connect to them ({str(error).splitlines()[0]}). Set "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME on every node to the interface that links the nodes."
        ) from error


def _avoid_hidden_gpus(ranks: Group) -> None:
    """SLURM hides a node's other GPUs from a task that has its own, and NCCL can crash when it tries to map them."""
    confined = "SLURM_PROCID" in os.environ and torch.cuda.device_count() == 1
    hosts = [
        host for host in ranks.all_gather_object("the check for hidden GPUs", confined and socket.gethostname()) if host
    ]
    if len(set(hosts)) < len(hosts) and "NCCL_P2P_DISABLE" not in os.environ:
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_NVLS_ENABLE="0")
        notice(
            "Each task sees only its own GPU, so a node's GPUs will talk through the host's memory. "
            "For their direct links, give srun --gpu-bind=none, or leave out --gpus-per-task."
        )


def _connect(ranks: Group, device: torch.device) -> None:
    """On a thread that can be left behind: nothing interrupts NCCL while it connects."""
    problem = [f"no answer within {BACKEND_START.total_seconds():g} s"]

    def count_ranks() -> None:
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                dist.all_reduce(count := torch.ones(1, device=device))
                problem[0] = "" if count.item() == ranks.size else f"a sum of {ranks.size} ones gave {count.item()}"
        except RuntimeError as error:
            problem[0] = " ".join(str(error).split())

    thread = threading.Thread(target=count_ranks, name="connect", daemon=True)
    thread.start()
    thread.join(BACKEND_START.total_seconds())
    if problem[0]:
        atexit.unregister(_leave)
        raise UsageError(
            f"Rank {ranks.rank} met the others, but {dist.get_backend()} cannot connect to them ({problem[0]}). Set "
            "NCCL_SOCKET_IFNAME on every node to the interface that links the nodes. If that is right, "
            "NCCL_DEBUG=INFO shows more, and NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 avoids a faulty link."
        )


def _leave() -> None:
    """Close NCCL when a script ends. Not after an uncaught error: it would wait for collectives that never finish."""
    if dist.is_initialized() and not hasattr(sys, "last_value") and not group.current.waiting:
        dist.destroy_process_group()


def announce_refusal(error: UsageError) -> None:
    """Tell torchrun's other nodes that this task will not come. torchrun itself would leave them waiting."""
    if int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        with suppress(dist.DistError, OSError):
            socket.create_connection((address, port), 5).close()  # torch is noisy about a store that is gone
            store = dist.TCPStore(address, port, timeout=timedelta(seconds=5))
            store.set(_for_these_nodes("refusal"), f"Another task was refused: {error} (On {socket.gethostname()}.)")
