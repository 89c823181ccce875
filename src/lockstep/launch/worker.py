"""A worker process, from the fork to its exit."""

import atexit
import ctypes
import faulthandler
import logging
import multiprocessing
import os
import platform
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import torch

from lockstep.distributed import debugger, group, processes, rendezvous, watchdog
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import pl, rank_zero_only
from lockstep.messages import UsageError, notice
from lockstep.trainer.step.finite import NotFiniteError

CRASHED, BAD_INPUT, DIVERGED, INTERRUPTED = 1, 2, 3, 128  # exit statuses; the last plus the signal's number
STACK_SIGNAL = signal.SIGURG  # which no scheduler sends; SIGUSR2 is submitit's


def main(
    work: Callable[[WorkerSpec], None], spec: WorkerSpec, pulse: watchdog.Pulse, timeout: float | None
) -> NoReturn:
    status, watchdog.pulse = CRASHED, pulse
    try:
        processes.die_with_parent()
        atexit._clear()  # the launcher's exit hooks came along with the fork
        threading.Thread(target=_beat, args=(pulse,), name="heartbeat", daemon=True).start()
        _take_signals()
        _outlive_the_terminal()
        _quieten()
        _keep_freed_memory()
        debugger.install(spec.rank)
        _join(spec)
        with watchdog.Watchdog(group.current, timeout).watching("the set-up"), stopping_together():
            work(spec)
        status = 0
    except processes.Interrupted as stop:
        status = int(stop.code or CRASHED)
    except BaseException as error:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch raises again for each loader worker that has died
        if killed := processes.killed_loader_worker(error):
            pulse.lost = True
            group.current.report_failure(killed)
        else:
            status = DIVERGED if isinstance(error, NotFiniteError) else BAD_INPUT if _is_bad_input(error) else CRASHED
            _report(error, spec)
    finally:
        try:
            _clean_up(run_exit_hooks=status == 0 or status > INTERRUPTED)
            pulse.ended = True  # so the launcher adds no error of its own
        finally:
            os._exit(status)  # a stuck thread would hold up a normal exit


@contextmanager
def stopping_together() -> Iterator[None]:
    """A rank that acted on the same stop signal a moment sooner is not a lost rank."""
    try:
        yield
    except group.PeerLostError:
        if processes.received:
            raise processes.Interrupted(processes.received) from None
        raise


def _beat(pulse: watchdog.Pulse) -> None:
    while True:
        time.sleep(0.1)
        pulse.beats += 1


def _take_signals() -> None:
    def stop(number: int, _frame: Any) -> None:
        processes.receive(number)
        if not processes.deferring:
            processes.deferring = True  # the scheduler and the launcher may both send it
            raise processes.Interrupted(number)

    processes.supervised = True
    for number in processes.STOP_SIGNALS:
        # The launcher counts Ctrl-Cs, and passes the first on.
        signal.signal(number, signal.SIG_IGN if number == signal.SIGINT else stop)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # a job runner's warning, which the launcher passes on too
    faulthandler.enable(2)
    faulthandler.register(STACK_SIGNAL, 2)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)


def _outlive_the_terminal() -> None:
    """A hang-up takes the terminal with it, and Ctrl-C the reader of a pipe. The checkpoint must still be written."""

    def quietly(method: Callable, *arguments: Any) -> Any:
        with suppress(OSError):
            return method(*arguments)

    for stream in (sys.stdout, sys.stderr):
        for name in ("write", "flush"):
            setattr(stream, name, partial(quietly, getattr(stream, name)))


def _quieten() -> None:
    """Lockstep says itself what runs where. Lightning's advice is about things that it has taken over."""
    for name in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=pl.utilities.warnings.PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*LeafSpec.* is deprecated")


def _keep_freed_memory() -> None:
    """glibc returns each step's activations to the system, and the next step waits for the same pages again."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        trim_threshold, top_pad, mmap_max = -1, -2, -4
        for setting, value in ((trim_threshold, 1024 << 20), (top_pad, 64 << 20), (mmap_max, 0)):
            ctypes.CDLL(None).mallopt(setting, value)


def _join(spec: WorkerSpec) -> None:
    tasks, devices = spec.tasks, spec.own_devices
    os.environ.update(LOCAL_RANK=str(spec.local_rank), NODE_RANK=str(tasks.node), MASTER_PORT=str(tasks.port))
    rank_zero_only.rank = spec.rank  # type: ignore[attr-defined]
    on_gpu = devices[0].type == "cuda"
    identities = [_try_gpu(device) for device in reversed(devices) if on_gpu]
    backend = "nccl" if on_gpu else "gloo"
    ranks = rendezvous.join(spec.rank, spec.size, tasks.address, tasks.port, backend, tasks.nodes == 1, spec.store_file)
    held = [identity for each in ranks.all_gather_object("the check of devices", identities) for identity in each]
    if len(set(held)) < len(held):
        raise UsageError("Two tasks were given the same GPU. Ask for as many GPUs as there are tasks on a node.")
    if spec.remark:
        notice(spec.remark)


def _try_gpu(device: torch.device) -> str:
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


def _is_bad_input(error: BaseException) -> bool:
    return isinstance(error, UsageError | pl.utilities.exceptions.MisconfigurationException)


def _report(error: BaseException, spec: WorkerSpec) -> None:
    lost = isinstance(error, group.PeerLostError)
    if lost:
        time.sleep(2)  # the rank that ended, or its launcher, knows why
    if lost or _is_bad_input(error):
        text = str(error)
        if "DataLoader worker process" in text:  # torch wraps a loader worker's error in its traceback
            text = text.rpartition("UsageError: ")[2].strip()
    else:
        where = f"Rank {spec.rank}" if spec.size > 1 else "The run"
        text = f"{where} failed.\n{''.join(traceback.format_exception(error)).rstrip()}"
    group.current.report_failure(text)


def _clean_up(run_exit_hooks: bool) -> None:
    for number in processes.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch raises when its loader workers end
    for child in multiprocessing.active_children():
        child.kill()
    if run_exit_hooks:
        atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
