"""What the loops read from must not outlive its use."""

import gc
import multiprocessing

import pytest
import pytorch_lightning as pl
from harness import Job
from oracle import Net, batches
from torch.utils.data import DataLoader

import lockstep
from lockstep.callbacks import Checkpoints


@pytest.mark.parametrize("persistent", [False, True])
def test_loader_workers_end_without_the_garbage_collector(persistent, tmp_path):
    """In a cycle, torch's queues are closed before it tells the workers to end, and it then waits 5 s for each."""

    def loader(_self):
        return DataLoader(batches().dataset, 7, num_workers=1, persistent_workers=persistent)

    def run(_arguments):
        hooks = {"train_dataloader": loader, "val_dataloader": loader, "evaluation_step": lambda *_: None}
        options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 2, "callbacks": [Checkpoints(tmp_path, None)]}
        gc.disable()
        pl.Trainer(strategy=lockstep.DPStrategy(), logger=False, **options).fit(type("Model", (Net,), hooks)())
        return len(multiprocessing.active_children())

    Job(run).succeeds()
