import copy
from types import SimpleNamespace

import pytest
import torch
from harness import assert_same, history, on, train
from subjects import TOY, layout
from torch.utils.data import DataLoader

import lockstep
from lockstep.callbacks import Stats, stats
from lockstep.loggers import History

ROWS = torch.randn(22, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Line(lockstep.Module):
    def __init__(self, on_step=lambda: None):
        super().__init__()
        self.layer, self.on_step = torch.nn.Linear(3, 1).double(), on_step

    def training_step(self, batch, batch_idx):
        self.on_step()
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]


def logged(name, model, loader, folder, **options):
    logger = History(folder)
    on(name, lambda make: make(logger=logger, callbacks=[Stats()], max_epochs=1, **options).fit(model, loader))
    return [row for row in logger.rows if "train/lr" in row]


@pytest.mark.parametrize("name", ["single1", "dp2"])
def test_the_rate_and_the_norm_before_clipping_are_a_plain_loops_and_only_steps_that_log_take_them(
    name, tmp_path, monkeypatch
):
    model, expected, calls = Line(), [], []
    layer = copy.deepcopy(model.layer)
    for step, rows in enumerate(ROWS.split(8)):
        layer.zero_grad()
        for part in rows.split(4):
            (layer(part).square().mean() / 2).backward()
        expected.append([step, 0.1 * 0.5**step, torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.01).item()])
        torch.optim.SGD(layer.parameters(), 0.1 * 0.5**step).step()
    measure = stats._gradient_norm
    monkeypatch.setattr(stats, "_gradient_norm", lambda optimizer: calls.append(1) or measure(optimizer))
    options = {"log_every_n_steps": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.01}
    rows = logged(name, model, DataLoader(ROWS, 4), tmp_path, **options)
    assert_same([[row["step"], row["train/lr"], row["train/grad_norm"]] for row in rows], expected[1:])
    assert len(calls) == 2


def test_time_in_the_loader_counts_as_waiting_and_a_run_that_mostly_waits_is_told(tmp_path, monkeypatch, capsys):
    now = [1.0]
    monkeypatch.setattr(stats, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def spend(seconds):
        now[0] += seconds

    loader = DataLoader(ROWS, 4, collate_fn=lambda rows: spend(3) or torch.stack(rows))
    rows = logged("single1", Line(lambda: spend(1)), loader, tmp_path, log_every_n_steps=2)
    assert (rows[1]["perf/samples_per_second"], rows[1]["perf/data_wait"]) == (1, 0.75)
    assert capsys.readouterr().err.count("data.num_workers") == 1


@pytest.mark.slow
def test_ranks_log_one_devices_rate_and_norm(tmp_path):
    for name in ("single1", "ddp3", "fsdp3"):
        job = train(*TOY, "callbacks=[stats,progress]", *layout(name), f"output_dir={tmp_path / name}").succeeds()
        assert "grad_norm=" in job.output
    one, *others = (
        history(tmp_path / name)[["train/lr", "train/grad_norm"]].dropna() for name in ("single1", "ddp3", "fsdp3")
    )
    assert len(one) == 12
    for other in others:
        assert_same(other.to_numpy(), one.to_numpy())
