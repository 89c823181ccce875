"""In processes of their own, since a fault here leaves a process broken or hangs it."""

import re

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from harness import QUIET, Job, on
from torch.utils.data import DataLoader

import lockstep


def solve_a_batch():
    a = torch.randn(4, 300, 300, dtype=torch.float64)
    b = torch.randn(4, 300, 1, dtype=torch.float64)
    np.testing.assert_allclose(torch.linalg.solve(a, b), np.linalg.solve(a.numpy(), b.numpy()), rtol=1e-6, atol=1e-8)


def thread_counts():
    return set(map(int, re.findall(r"(?:omp|mkl)_get_max_threads\(\) : (\d+)", torch.__config__.parallel_info())))


class Solver(pl.LightningModule):
    def __init__(self, threads):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.threads = threads

    def training_step(self, batch):
        solve_a_batch()
        assert thread_counts() == {self.threads}
        return self.layer(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(("layout", "deterministic"), [("single1", False), ("dp2", False), ("single1", True)])
def test_cores_are_shared_out_and_batched_linear_algebra_works_during_and_after_a_run(layout, deterministic):
    def run(_):
        cores = torch.get_num_threads()
        model = Solver(1 if deterministic else max(1, cores // int(layout[-1])))
        on(layout, lambda make: make(2, deterministic=deterministic).fit(model, DataLoader(torch.ones(4, 1), 4)))
        assert thread_counts() == {cores}
        solve_a_batch()
        return 0

    Job(run, OMP_NUM_THREADS=None).wait(60).succeeds()


def test_batched_linear_algebra_works_in_a_script_that_starts_its_own_ranks():
    def run(_):
        trainer = pl.Trainer(strategy=lockstep.DDPStrategy(), accelerator="cpu", devices=1, max_epochs=1, **QUIET)
        trainer.fit(Solver(torch.get_num_threads()), DataLoader(torch.ones(4, 1), 4))
        return 0

    Job(run, OMP_NUM_THREADS=None).wait(60).succeeds()
