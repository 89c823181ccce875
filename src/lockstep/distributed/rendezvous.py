"""How the ranks find each other at the start, without waiting for ever for one that will not come."""

import os
import socket
import sys
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lockstep.distributed import group, processes
from lockstep.distributed.group import BACKEND_TIMEOUT, Group
from lockstep.messages import UsageError, silence_notices

JOIN_TIMEOUT = timedelta(minutes=10)
CONNECT_TIMEOUT = timedelta(seconds=20)  # once all ranks have met


def host(listener: socket.socket) -> Any:
    """A store on a bound socket. Left to itself, a store listens on every interface."""
    address, port = listener.getsockname()
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def join(rank: int, size: int, address: str, port: int, backend: str, one_machine: bool, hosted: bool = False) -> Group:
    """Meet the other ranks, once per process. Rank 0 hosts the store, unless a launcher has `hosted` it."""
    if size == 1 or group.current.size > 1:
        return group.current
    if one_machine:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
    hosts = rank == 0 and not hosted and not dist.is_torchelastic_launched()
    try:
        store = _meet(_store(rank, size, address, port, one_machine, hosts), rank, size)
    except (dist.DistError, OSError) as error:
        raise UsageError(
            f"Rank {rank} of {size} could not meet the others at {address}:{port} ({str(error).splitlines()[0]}). "
            "Check that every node was started, and that MASTER_ADDR and MASTER_PORT are reachable and free."
        ) from error
    _trial = one_machine or _try_network(store, rank, size)  # open until every rank is done with it
    with processes.patient_threads():
        if not dist.is_initialized():
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=BACKEND_TIMEOUT)
        group.current = Group(rank, size, dist.PrefixStore("lockstep", store))
    silence_notices(rank > 0)
    return group.current


def _store(rank: int, size: int, address: str, port: int, one_machine: bool, hosts: bool) -> Any:
    if dist.is_torchelastic_launched():
        return next(dist.rendezvous("env://", rank, size, timeout=JOIN_TIMEOUT))[0]
    address = "127.0.0.1" if one_machine else address
    if one_machine and hosts:
        return host(socket.create_server((address, port)))
    return dist.TCPStore(address, port, size, hosts, JOIN_TIMEOUT, wait_for_workers=False)


def _meet(store: Any, rank: int, size: int) -> Any:
    """Wait for all ranks here, since the backend would wait for days. Returns a fresh part of the store.

    torchrun keeps its store over restarts, and nodes count those differently. So rank 0 names the part, in answer
    to a ticket that no earlier start has used.
    """
    if (other := int(store.compare_set("size", "", str(size)))) != size:
        advice = "Give every node as many GPUs, and the same trainer.gpus."
        store.set("refusal", f"The nodes have different numbers of devices, for {other} ranks or {size}. {advice}")
    ticket, part = uuid.uuid4().hex, None
    store.set(f"ticket {rank}", ticket)
    deadline = time.monotonic() + JOIN_TIMEOUT.total_seconds()
    while part is None or part.add("present", 0) < size:
        if store.check(["refusal"]):
            raise UsageError(store.get("refusal").decode())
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


def announce_refusal(error: UsageError) -> None:
    """Tell torchrun's other nodes that this task will not come. torchrun itself would leave them waiting."""
    if int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        with suppress(dist.DistError, OSError):
            socket.create_connection((address, port), 5).close()  # torch is noisy about a store that is gone
            store = dist.TCPStore(address, port, timeout=timedelta(seconds=5))
            store.set("refusal", f"Another task was refused: {error} (On {socket.gethostname()}.)")
