"""tests/test_experiments.py checks both across layouts, and the probe on MNIST. Here: what they compute."""

import numpy as np
import pytest
import torch
from harness import train
from scipy.spatial.distance import cdist

from lockstep.run.loading import load
from lockstep_data.pictures import bundled_digits
from lockstep_examples.distances import energy_distance
from lockstep_examples.models.contrastive import SimCLR
from lockstep_examples.pictures import embedding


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
def test_the_gan_draws_the_digits_that_it_is_asked_for(tmp_path):
    train("experiment=gan", "trainer.max_epochs=8", "scheduler=none", f"output_dir={tmp_path}").succeeds()
    pictures, labels = bundled_digits()
    asked, noise = torch.arange(500) % 10, torch.randn(500, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        samples = load(tmp_path / "checkpoints/last.ckpt")(noise, asked)
    nearest = torch.cdist(samples.flatten(1), pictures.flatten(1) / 255).argmin(1)
    assert (labels[nearest] == asked).float().mean() > 0.6
    assert len(nearest.unique()) > 100  # and not one picture for each digit


def test_the_embedding_picture_keeps_each_label_with_its_own_features():
    labels = torch.arange(40) % 2
    features = 10 * labels[:, None] + torch.randn(40, 8, generator=torch.Generator().manual_seed(0))
    zeros, ones = (
        each.get_offsets() for each in embedding(None, {"embedding": features, "target": labels}).axes[0].collections
    )
    assert len(zeros) == len(ones) == 20
    assert (np.sort(cdist(zeros, zeros))[:, 1] < cdist(zeros, ones).min(1)).all()
