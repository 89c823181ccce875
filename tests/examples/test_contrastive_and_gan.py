"""tests/test_experiments.py checks both across layouts. Here: that they compute the right thing, and learn."""

import numpy as np
import pytest
import torch
from harness import metrics, train
from PIL import Image
from scipy.spatial.distance import cdist

import lockstep
from lockstep_examples.data.digits import bundled_digits
from lockstep_examples.distances import energy_distance
from lockstep_examples.models.contrastive import SimCLR

CUT = ("strategy=dp", "trainer.gpus=2", "strict=true")


def test_the_contrastive_loss_is_the_papers():
    views = np.random.default_rng(0).normal(size=(10, 4))
    scores = np.exp((1 - cdist(views, views, "cosine")) / 0.5)
    expected = np.mean([-np.log(row[(at + 5) % 10] / (row.sum() - row[at])) for at, row in enumerate(scores)])
    assert SimCLR(temperature=0.5).contrastive_loss(*torch.tensor(views).chunk(2)) == pytest.approx(expected, abs=1e-12)


def test_labels_do_not_reach_the_encoder():
    gradients = []
    for labels in (torch.arange(6), torch.zeros(6, dtype=torch.long)):
        torch.manual_seed(0)
        model = SimCLR()
        model.log = lambda *_, **__: None
        model.training_step([torch.rand(6, 1, 28, 28), labels], 0).backward()
        gradients.append((model.encoder[0].weight.grad, model.probe.weight.grad))
    assert [torch.equal(*pair) for pair in zip(*gradients, strict=True)] == [True, False]


@pytest.mark.parametrize("rows", [1, 40])
def test_the_energy_distance_is_its_definition(rows):
    real, fake = np.random.default_rng(0).random((2, rows, 784))
    expected = 2 * cdist(real, fake).mean() - cdist(real, real).mean() - cdist(fake, fake).mean()
    assert energy_distance(torch.tensor(real), torch.tensor(fake)) == pytest.approx(expected, abs=1e-12)


@pytest.mark.slow
def test_simclr_puts_equal_digits_near_each_other(tmp_path):
    train("experiment=contrastive", "trainer.max_epochs=6", *CUT, f"output_dir={tmp_path}").succeeds()
    assert metrics(tmp_path)["test/accuracy"] > 0.87
    assert len(Image.open(tmp_path / "test_samples.png").getcolors(10**6)) > 10


@pytest.mark.slow
def test_the_gan_draws_the_digits_that_it_is_asked_for(tmp_path):
    train("experiment=gan", "trainer.max_epochs=8", "scheduler=none", *CUT, f"output_dir={tmp_path}").succeeds()
    pictures, labels = bundled_digits()
    asked, noise = torch.arange(500) % 10, torch.randn(500, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        samples = lockstep.load(tmp_path / "checkpoints/last.ckpt")(noise, asked)
    nearest = torch.cdist(samples.flatten(1), pictures.flatten(1) / 255).argmin(1)
    assert (labels[nearest] == asked).float().mean() > 0.6
    assert len(nearest.unique()) > 100  # and not one picture for each digit
