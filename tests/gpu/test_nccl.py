"""Real NCCL on one GPU: two ranks that take each other for different machines, and talk over loopback."""

import os
import socket
import sys
from itertools import product

import pytest
import torch
from harness import ROOT, Job, assert_same
from oracle import plain_loop

pytestmark = pytest.mark.gpu(real=True)

ACCELERATOR = "cuda"
# A script of its own, since NCCL warns of a process group left open only when the interpreter ends.
SCRIPT = """
import datetime, os, sys, time
import pytorch_lightning as pl, torch
import lockstep
from harness import QUIET
from lockstep.distributed import group, rendezvous
from lockstep.sharding.backward import reducer
from oracle import Net, fit

accelerator, strategy, case = sys.argv[1:]
rank = int(os.environ["NODE_RANK"])
rendezvous.BACKEND_START = datetime.timedelta(seconds=45)
reducer.BUCKET_BYTES = reducer.LEAST_BUCKET_BYTES = 64  # so that the sums overlap

class Subject(Net):
    def __init__(self):
        super().__init__()
        if case == "buffers":
            self.register_buffer("signed", torch.tensor([-7 - rank], dtype=torch.int16))
            self.register_buffer("unsigned", torch.tensor([7 + rank], dtype=torch.uint32))

    def loss(self, x, y):
        if case == "gathers":
            total = lockstep.summed((self.net(x) - y).square().sum())
            return (total / len(lockstep.gather_rows(x)) + super().loss(*map(lockstep.gather_rows, (x, y)))) / 2
        return super().loss(x, y)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if case == "stall" and batch_idx == 2 and rank == 1:
            time.sleep(600)
        if case == "stall in a collective" and batch_idx == 2:
            if rank == 1:
                time.sleep(600)
            group.current.broadcast_tensors([ones := torch.ones(9, device=self.device)])
            ones = group.current.all_gather(ones)[1]
            ones.tolist()

def make_trainer(**options):
    blocks = {"blocks": ["Linear"]} if strategy == "FSDPStrategy" else {}
    chosen = getattr(lockstep, strategy)(timeout=20 if "stall" in case else 300, seed=0, **blocks)
    placement = {"accelerator": accelerator, "devices": 1, "num_nodes": 2, "deterministic": case == "ordered"}
    return pl.Trainer(strategy=chosen, **placement, **QUIET, **options)

torch.save(fit("64-true", 2, Subject)(make_trainer), f"{rank}.pt")
"""


def _script(arguments):
    os.execv(sys.executable, [sys.executable, "-c", SCRIPT, *arguments])


@pytest.fixture
def nodes(tmp_path):
    def start(strategy, case, second_interface="lo"):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        common = {
            **dict.fromkeys(("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"), "1"),
            **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"},
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(ROOT / "tests"), str(ROOT / "src")]),
        }
        return [
            Job(_script, ACCELERATOR, strategy, case, cwd=tmp_path, **common, **own)
            for own in (
                {"NODE_RANK": "0", "NCCL_HOSTID": "first", "NCCL_SOCKET_IFNAME": "lo"},
                {"NODE_RANK": "1", "NCCL_HOSTID": "second", "NCCL_SOCKET_IFNAME": second_interface},
            )
        ]

    return start


@pytest.mark.parametrize(
    ("strategy", "case"),
    [("DDPStrategy", "ordered"), *product(("DDPStrategy", "FSDPStrategy"), ("plain", "gathers"))],
)
def test_two_ranks_match_a_plain_loop_and_nccl_warns_of_nothing(nodes, strategy, case, tmp_path):
    for rank, job in enumerate(nodes(strategy, case)):
        output = job.succeeds().output
        assert_same(torch.load(tmp_path / f"{rank}.pt"), plain_loop("64-true", 2), 1e-12)
        assert "destroy_process_group" not in output and "unbatched" not in output, output


def test_buffers_of_types_that_nccl_lacks_are_shared(nodes, tmp_path):
    for job in nodes("DDPStrategy", "buffers"):
        job.succeeds()
    state = torch.load(tmp_path / "1.pt")
    assert (state["signed"].tolist(), state["unsigned"].tolist()) == ([-7], [7])


@pytest.mark.parametrize("case", ["stall", "stall in a collective"])
def test_a_stalled_rank_is_named_and_the_one_that_waits_for_it_is_not(nodes, case):
    jobs = [job.wait(120) for job in nodes("DDPStrategy", case)]
    output = "".join(job.output for job in jobs)
    assert all(job.status for job in jobs), output
    assert "Rank 1 is behind" in output and "Rank 0 is behind" not in output, output


def test_a_wrong_interface_ends_both_ranks_at_the_start(nodes):
    for job in nodes("DDPStrategy", "plain", second_interface="missing"):
        assert job.wait(120).status and "NCCL_SOCKET_IFNAME on every node" in job.output, job.output
