"""A worker process, from the fork to its exit."""

import atexit
import faulthandler
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import NoReturn, ParamSpec, TypeVar

import torch

from lockstep.distributed import children, debugger, group, heap, rendezvous, stop_signals, watchdog
from lockstep.distributed.connections import PeerLostError
from lockstep.distributed.failures import rank_name, report_failure
from lockstep.distributed.watchdog import Heartbeat, Watchdog
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import pl, rank_zero_only
from lockstep.messages import UsageError, notice
from lockstep.trainer.step.finite import NotFiniteError

P = ParamSpec("P")
T = TypeVar("T")

# Exit statuses
CRASHED = 1
BAD_INPUT = 2
DIVERGED = 3
INTERRUPTED = stop_signals.INTERRUPTED  # plus the signal's number

STACK_SIGNAL = signal.SIGURG  # has the worker print its stacks. No scheduler sends it; SIGUSR2 is submitit's.


def main(work: Callable[[WorkerSpec], None], spec: WorkerSpec, heartbeat: Heartbeat, timeout: float | None) -> NoReturn:
    """Set up a newly forked process, meet the other ranks, call `work`, report any error and exit."""
    status = CRASHED
    watchdog.heartbeat = heartbeat
    try:
        _set_up_process(heartbeat)
        with ExitStack() as undo:
            debugger.install(spec.rank, undo)
            _join(spec)
            with Watchdog(group.current, timeout).watching("the set-up"), stopping_together():
                work(spec)
        status = 0
    except stop_signals.Interrupted as stop:
        status = int(stop.code or CRASHED)
    except BaseException as error:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch raises again for each loader worker that has died
        killed_loader_worker = children.killed_loader_worker(error)
        if killed_loader_worker:
            heartbeat.may_restart = True
            report_failure(group.current, killed_loader_worker)
        else:
            status = _status_for(error)
            _report(error, spec)
    finally:
        try:
            _clean_up(run_exit_hooks=status == 0 or status > INTERRUPTED)
            heartbeat.has_reported = True  # so the launcher adds no error of its own
        finally:
            os._exit(status)  # a stuck thread would hold up a normal exit


@contextmanager
def stopping_together() -> Iterator[None]:
    """After a stop signal, raise `Interrupted` for a lost rank: it has acted on the same signal a moment sooner."""
    try:
        yield
    except PeerLostError:
        if stop_signals.received:
            raise stop_signals.Interrupted(stop_signals.received) from None
        raise


def _set_up_process(heartbeat: Heartbeat) -> None:
    children.die_with_parent()
    atexit._clear()  # the launcher's exit hooks came along with the fork
    threading.Thread(target=_beat, args=(heartbeat,), name="heartbeat", daemon=True).start()
    _handle_signals()
    _outlive_the_terminal()
    _quieten_lightning()
    heap.keep_freed_memory()


def _beat(heartbeat: Heartbeat) -> None:
    while True:
        time.sleep(0.1)
        heartbeat.beats += 1


def _handle_signals() -> None:
    stop_signals.supervised = True
    for number in stop_signals.STOP_SIGNALS:
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_IGN)  # the launcher counts Ctrl-Cs, and passes the first on
        else:
            signal.signal(number, stop_signals.stop_unless_deferring)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # a job runner's warning, which the launcher passes on too
    faulthandler.enable(file=2)  # stderr's descriptor, whatever `sys.stderr` is
    faulthandler.register(STACK_SIGNAL, file=2)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals.STOP_SIGNALS)  # the launcher blocked them for the fork


def _outlive_the_terminal() -> None:
    """Ignore failures to print, for the rest of the process's life.

    A hang-up takes the terminal with it, and Ctrl-C the reader of a pipe. The checkpoint must still be written.
    """
    for stream in (sys.stdout, sys.stderr):
        for name in ("write", "flush"):
            setattr(stream, name, _ignoring_os_errors(getattr(stream, name)))


def _ignoring_os_errors(function: Callable[P, T]) -> Callable[P, T | None]:
    def call(*args: P.args, **kwargs: P.kwargs) -> T | None:
        with suppress(OSError):
            return function(*args, **kwargs)
        return None

    return call


def _quieten_lightning() -> None:
    """Lockstep says itself what runs where. Lightning's advice is about things that Lockstep has taken over."""
    for name in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=pl.utilities.warnings.PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*LeafSpec.* is deprecated")


def _join(spec: WorkerSpec) -> None:
    """Take this worker's devices, and meet the other ranks."""
    tasks = spec.tasks
    os.environ.update(LOCAL_RANK=str(spec.local_rank), NODE_RANK=str(tasks.node), MASTER_PORT=str(tasks.port))
    rank_zero_only.rank = spec.rank  # type: ignore[attr-defined]

    backend = "gloo"
    own_gpus = []
    if spec.own_devices[0].type == "cuda":
        backend = "nccl"
        own_gpus = [_try_gpu(device) for device in reversed(spec.own_devices)]  # so the first ends up as current

    one_machine = tasks.nodes == 1
    ranks = rendezvous.join(spec.rank, spec.size, tasks.address, tasks.port, backend, one_machine, spec.store_file)
    gpus_by_rank = ranks.all_gather_object("the check of devices", own_gpus)
    all_gpus = list(chain.from_iterable(gpus_by_rank))
    if len(set(all_gpus)) < len(all_gpus):
        raise UsageError("Two tasks were given the same GPU. Ask for as many GPUs as there are tasks on a node.")
    if spec.remark:
        notice(spec.remark)


def _try_gpu(device: torch.device) -> str:
    """Make a GPU the current one, and run a kernel on it. Returns a name that no other GPU has."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi counts
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        refusal = UsageError(
            f"The GPU {device} is present but unusable: {str(error).splitlines()[0]}. "
            "Install a torch built for this GPU and driver, or set trainer.gpus=0 for the CPU."
        )
        rendezvous.announce_refusal(refusal)
        raise refusal from error
    return f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"


def _status_for(error: BaseException) -> int:
    if isinstance(error, NotFiniteError):
        return DIVERGED
    if _is_bad_input(error):
        return BAD_INPUT
    return CRASHED


def _is_bad_input(error: BaseException) -> bool:
    return isinstance(error, UsageError | pl.utilities.exceptions.MisconfigurationException)


def _report(error: BaseException, spec: WorkerSpec) -> None:
    """Print the error, with a traceback only if it is neither bad input nor a lost rank."""
    if isinstance(error, PeerLostError):
        time.sleep(2)  # the rank that ended, or its launcher, knows why and should be first to say so
        text = str(error)
    elif _is_bad_input(error):
        text = str(error)
        if "DataLoader worker process" in text:  # torch wraps a loader worker's error in its traceback
            text = text.rpartition("UsageError: ")[2].strip()
    else:
        stack = "".join(traceback.format_exception(error)).rstrip()
        text = f"{rank_name(spec.rank, spec.size)} failed.\n{stack}"
    report_failure(group.current, text)


def _clean_up(run_exit_hooks: bool) -> None:
    """Do what a normal exit would, without waiting for anything."""
    for number in stop_signals.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch raises when its loader workers end
    for child in multiprocessing.active_children():
        child.kill()
    if run_exit_hooks:
        atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
