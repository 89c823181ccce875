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
from contextlib import ExitStack, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from lockstep.distributed import debugger, group, security, stop_signals
from lockstep.distributed.connections import BACKEND_TIMEOUT
from lockstep.distributed.group import Group
from lockstep.distributed.threads import patient_threads
from lockstep.distributed.watchdog import Watchdog
from lockstep.messages import UsageError, notice, silence_notices

JOIN_TIMEOUT = timedelta(minutes=10)
CONNECT_TIMEOUT = timedelta(seconds=20)  # once all ranks have met
BACKEND_START = timedelta(minutes=3)  # NCCL explores every node's hardware first


def join(rank: int, size: int, address: str, port: int, backend: str, one_machine: bool, file: str = "") -> Group:
    """Meet the other ranks: in a launcher's private `file`, or else at the address. Sets and returns `group.current`.

    The ranks then stay together until the process ends, so a second call only returns their group.
    """
    if size == 1 or group.current.size > 1:
        return group.current
    if one_machine:
        loopback = "lo" if sys.platform == "linux" else "lo0"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)

    store = _meet(rank, size, address, port, one_machine, file)
    key = _agree_on_key(store, one_machine)
    if not one_machine:
        _trial_group = _try_network(store, rank, size)  # the name keeps it open until every rank is done with it
    group.current = _make_groups(store, rank, size, backend, key)

    silence_notices(rank > 0)
    until_exit = ExitStack()  # a script's ranks share the terminal between its runs too
    atexit.register(until_exit.close)
    debugger.install(rank, until_exit)

    device = torch.device("cpu")
    if backend == "nccl":
        _avoid_hidden_gpus(group.current)
        device = torch.device("cuda", torch.cuda.current_device())
    _connect(group.current, device)
    return group.current


def announce_refusal(error: UsageError) -> None:
    """Tell torchrun's other nodes that this task will not come. torchrun itself would leave them waiting."""
    if int(os.environ.get("GROUP_WORLD_SIZE", 1)) <= 1:
        return
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    with suppress(dist.DistError, OSError):
        socket.create_connection((address, port), timeout=5).close()  # torch is noisy about a store that is gone
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=5))
        store.set(_key_for_these_nodes("refusal"), f"Another task was refused: {error} (On {socket.gethostname()}.)")


# 1. The store


def _meet(rank: int, size: int, address: str, port: int, one_machine: bool, file: str) -> dist.Store:
    """Return a store that is this start's alone, once all ranks have come to it."""
    try:
        if file:
            return security.meet_in(file, rank, size, JOIN_TIMEOUT)
        store = _open_tcp_store(rank, size, address, port, one_machine)
        store = _wait_for_all_ranks(store, rank, size)
        if one_machine:
            return _move_to_private_store(store, rank, size)
        return store
    except (RuntimeError, OSError) as error:
        place = file or f"{address}:{port}"
        raise UsageError(
            f"Rank {rank} of {size} could not meet the others at {place} ({str(error).splitlines()[0]}). "
            "Check that every node was started, and that MASTER_ADDR and MASTER_PORT are reachable and free."
        ) from error


def _open_tcp_store(rank: int, size: int, address: str, port: int, one_machine: bool) -> dist.Store:
    """Connect to torchrun's store, or else to one that rank 0 hosts."""
    if dist.is_torchelastic_launched():
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=JOIN_TIMEOUT))
        return store
    listener = None
    if one_machine:
        address = "127.0.0.1"
        if rank == 0:  # left to itself, a store listens on every interface
            listener = socket.create_server((address, port)).detach()
    return dist.TCPStore(
        address,
        port,
        world_size=size,
        is_master=rank == 0,
        timeout=JOIN_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def _wait_for_all_ranks(store: dist.Store, rank: int, size: int) -> dist.Store:
    """Wait here, since the backend would wait for days. Returns the part of the store under a fresh prefix.

    torchrun keeps its store over restarts, and nodes count those differently. So each rank posts a random ticket,
    which no earlier start has used, and rank 0 answers each ticket with the prefix.
    """
    refusal_key = _key_for_these_nodes("refusal")
    first_size = int(store.compare_set(_key_for_these_nodes("size"), "", str(size)))
    if first_size != size:
        problem = f"The nodes have different numbers of devices, for {first_size} ranks or {size}."
        store.set(refusal_key, f"{problem} Give every node as many GPUs, and the same trainer.gpus.")

    ticket = uuid.uuid4().hex
    store.set(f"ticket {rank}", ticket)
    fresh_store = None
    deadline = time.monotonic() + JOIN_TIMEOUT.total_seconds()
    while fresh_store is None or fresh_store.add("present", 0) < size:  # adding 0 reads the counter
        if store.check([refusal_key]):
            raise UsageError(store.get(refusal_key).decode())
        if time.monotonic() > deadline:
            raise TimeoutError(f"some were still missing after {JOIN_TIMEOUT}")
        if rank == 0:
            _answer_tickets(store, size, prefix=ticket)
        if fresh_store is None and store.check([ticket]):
            fresh_store = dist.PrefixStore(store.get(ticket).decode(), store)
            fresh_store.add("present", 1)
        time.sleep(0.02)
    return fresh_store


def _answer_tickets(store: dist.Store, size: int, prefix: str) -> None:
    for rank in range(size):
        if store.check([f"ticket {rank}"]):
            ticket = store.get(f"ticket {rank}").decode()
            store.set(ticket, prefix)


def _key_for_these_nodes(key: str) -> str:
    """A key that stops counting when torchrun goes on with more or fewer nodes."""
    return f"{key} {os.environ.get('GROUP_WORLD_SIZE')}"


def _move_to_private_store(public: dist.Store, rank: int, size: int) -> dist.Store:
    """Go from a store that every user of the machine can reach to one in a private file."""
    if rank > 0:
        return security.meet_in(public.get("private").decode(), rank, size, CONNECT_TIMEOUT)
    with security.store_file() as file:
        public.set("private", file)
        return security.meet_in(file, rank, size, CONNECT_TIMEOUT)


def _agree_on_key(store: dist.Store, one_machine: bool) -> bytes:
    """Return the key that signs this job's messages. See Note [Strangers]."""
    secret = b"" if one_machine else security.secret()
    random_part = store.compare_set("key", "", os.urandom(32).hex())  # the first rank's value stays
    return secret + random_part


# 2. The network


def _try_network(store: dist.Store, rank: int, size: int) -> "dist.ProcessGroupGloo":
    """Connect with a short timeout. A rank that the others cannot reach would wait for them until the backend's."""
    try:
        trial_group = dist.ProcessGroupGloo(dist.PrefixStore("trial", store), rank, size, CONNECT_TIMEOUT)
        trial_group.barrier().wait()  # type: ignore[attr-defined]
        return trial_group
    except RuntimeError as error:
        raise UsageError(
            f"Rank {rank} met the others but cannot connect to them ({str(error).splitlines()[0]}). Set "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME on every node to the interface that links the nodes."
        ) from error


# 3. The backend


def _make_groups(store: dist.Store, rank: int, size: int, backend: str, key: bytes) -> Group:
    """Make torch's default group, unless the user has, and ours."""
    watchdog = Watchdog(Group(), BACKEND_START.total_seconds())
    with watchdog.watching("the start of the backend"), patient_threads():
        if not dist.is_initialized():
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=BACKEND_TIMEOUT)
            if backend == "nccl" and not stop_signals.supervised:  # a worker ends without running destructors
                atexit.register(_close_nccl)
        return Group(rank, size, dist.PrefixStore("lockstep", store), key)


def _avoid_hidden_gpus(ranks: Group) -> None:
    """Turn off NCCL's direct links where SLURM hides a node's other GPUs from each task. NCCL can crash on them."""
    is_confined = "SLURM_PROCID" in os.environ and torch.cuda.device_count() == 1
    own_host = socket.gethostname() if is_confined else ""
    hosts = [host for host in ranks.all_gather_object("the check for hidden GPUs", own_host) if host]
    some_share_a_host = len(set(hosts)) < len(hosts)
    if some_share_a_host and "NCCL_P2P_DISABLE" not in os.environ:
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_NVLS_ENABLE="0")
        notice(
            "Each task sees only its own GPU, so a node's GPUs will talk through the host's memory. "
            "For their direct links, give srun --gpu-bind=none, or leave out --gpus-per-task."
        )


def _connect(ranks: Group, device: torch.device) -> None:
    """Make the backend connect, by a first all-reduce. Raises if that fails, is wrong, or takes too long."""
    problem = f"no answer within {BACKEND_START.total_seconds():g} s"

    def count_ranks() -> None:
        nonlocal problem
        try:
            # A new thread starts on GPU 0. With -1, the block does nothing.
            with torch.cuda.device(device if device.type == "cuda" else -1):
                count = torch.ones(1, device=device)
                dist.all_reduce(count)
                total = count.item()
            problem = "" if total == ranks.size else f"a sum of {ranks.size} ones gave {total}"
        except RuntimeError as error:
            problem = " ".join(str(error).split())

    # On a thread that can be left behind: nothing interrupts NCCL while it connects.
    thread = threading.Thread(target=count_ranks, name="connect", daemon=True)
    thread.start()
    thread.join(BACKEND_START.total_seconds())
    if problem:
        atexit.unregister(_close_nccl)
        raise UsageError(
            f"Rank {ranks.rank} met the others, but {dist.get_backend()} cannot connect to them ({problem}). Set "
            "NCCL_SOCKET_IFNAME on every node to the interface that links the nodes. If that is right, "
            "NCCL_DEBUG=INFO shows more, and NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 avoids a faulty link."
        )


def _close_nccl() -> None:
    """Close NCCL when a script ends. Not after an uncaught error: it would wait for collectives that never finish."""
    had_uncaught_error = hasattr(sys, "last_value")
    if dist.is_initialized() and not had_uncaught_error and not group.current.waiting:
        dist.destroy_process_group()
