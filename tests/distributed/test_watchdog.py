"""Waits that use the CPU, as CUDA's do. There is a stand-in for the GPU."""

import hashlib
import time
from types import SimpleNamespace

import pytest
import torch
from harness import CPU, Job

from lockstep.distributed.group import Group
from lockstep.distributed.watchdog import Watchdog

pytestmark = pytest.mark.slow


def spin(seconds):
    """As CUDA does: it uses a core, and lets other threads have the interpreter."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        hashlib.sha256(bytes(2**20))


def with_a_gpu(arguments):
    wait, seconds_for_its_queue = arguments
    done = SimpleNamespace(record=lambda _: None, synchronize=lambda: time.sleep(seconds_for_its_queue))
    answers = {"is_initialized": True, "device_count": 1, "memory_reserved": 1, "default_stream": None, "Event": done}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    with Watchdog(Group(), 2).watching("a step"):
        {"spins": spin, "sleeps": time.sleep}[wait](5)
    return 0


@pytest.mark.parametrize(
    ("host", "queue", "status"), [("spins", 0.5, 0), ("sleeps", 0.5, 0), ("spins", 600, 1), ("sleeps", 0, 1)]
)
def test_a_host_that_waits_for_a_gpu_works_only_if_the_gpu_does(host, queue, status):
    job = Job(with_a_gpu, host, queue).wait()
    assert (job.status, "no progress for 2 s" in job.output) == (status, bool(status)), job.output


def test_spinning_in_a_collective_is_no_work():
    def run(_):
        ranks = Group()
        with Watchdog(ranks, 2).watching("a step"), ranks.awaiting(CPU):
            spin(20)
        return 0

    job = Job(run).wait()
    assert job.status == 1 and "no progress for 2 s" in job.output
