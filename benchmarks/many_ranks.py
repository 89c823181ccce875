"""What the control group costs a rank as the ranks grow, in bytes. Linux only.

python benchmarks/many_ranks.py [RANKS ...]
"""

import multiprocessing
import resource
import socket
import sys

import psutil

from lockstep.distributed import rendezvous
from lockstep.tables import table

SAMPLES, BATCH, REPORT_BYTES, STEPS = 1_000_000, 1000, 1000, 10


def written():
    """As the kernel counts it, so with gloo's own headers."""
    return psutil.Process().io_counters().write_chars


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def work(rank, size, port, results):
    group = rendezvous.join(rank, size, "127.0.0.1", port, "gloo", one_machine=True)

    def step():
        group.all_gather_object("a batch's outline", bytes(REPORT_BYTES))
        group.barrier("the backward pass")
        group.all_gather_object("whether to stop or save", False)

    step()
    start = written()
    for _ in range(STEPS):
        step()
    per_step, start, memory = (written() - start) / STEPS, written(), peak_memory()
    order = [list(range(first, first + BATCH)) for first in range(0, SAMPLES, BATCH)] if rank == 0 else None
    assert group.broadcast("the order of samples", order)[-1][-1] == SAMPLES - 1
    costs = group.all_gather_object(
        "the costs", (per_step / 1e3, (written() - start) / 1e6, (peak_memory() - memory) / 1e6)
    )
    if rank == 0:
        results.put([f"{max(column):.1f}" for column in zip(*costs, strict=True)])
    group.barrier("the end")


def measure(size):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [context.Process(target=work, args=(rank, size, port, results), daemon=True) for rank in range(size)]
    for process in ranks:
        process.start()
    costs = results.get(timeout=600)
    for process in ranks:
        process.join()
    return [size, *costs]


if __name__ == "__main__":
    print(f"The most that any rank needs, for reports of {REPORT_BYTES} bytes and an order of {SAMPLES:,} samples:")
    header = ["ranks", "kB sent in a step", "MB sent for the order", "MB of memory for the order"]
    print(table([header, *(measure(int(size)) for size in sys.argv[1:] or (2, 4, 8, 16))]))
