import os
import socket
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from harness import CPU, start_ranks

from lockstep.distributed import group, rendezvous


def test_a_backend_that_never_connects_is_given_up_with_advice(tmp_path):
    def run(_make_trainer):
        rendezvous.BACKEND_START = timedelta(seconds=1)
        if group.current.rank == 1:
            time.sleep(600)
        rendezvous._connect(group.current, CPU)

    start_ranks(2, run, tmp_path).refuses("Rank 0 met the others", "no answer within 1 s", "NCCL_SOCKET_IFNAME")


@pytest.mark.parametrize(
    ("environment", "visible", "other_host", "disabled"),
    [
        ({"SLURM_PROCID": "0"}, 1, socket.gethostname(), "1"),
        ({"SLURM_PROCID": "0", "NCCL_P2P_DISABLE": "0"}, 1, socket.gethostname(), "0"),
        ({"SLURM_PROCID": "0"}, 1, "another node", None),
        ({"SLURM_PROCID": "0"}, 2, socket.gethostname(), None),
        ({}, 1, socket.gethostname(), None),
    ],
)
def test_direct_links_are_off_only_where_slurm_hides_a_nodes_other_gpus(
    environment, visible, other_host, disabled, monkeypatch, capsys
):
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    rendezvous._avoid_hidden_gpus(SimpleNamespace(all_gather_object=lambda _topic, own: [own, own and other_host]))
    assert os.environ.get("NCCL_P2P_DISABLE") == disabled
    assert ("--gpu-bind=none" in capsys.readouterr().err) == (disabled == "1")
