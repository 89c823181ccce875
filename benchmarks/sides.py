"""Both sides of each comparison. Each returns its time in seconds, and a figure for the quality that it reached."""

import csv
import gzip
import os
import time
from pathlib import Path
from statistics import mean

import pytorch_lightning as pl
import torch
import torchmetrics
import torchvision
from omegaconf import OmegaConf, open_dict
from timing import GPUS, epoch_clock, mark, step_clock, typical
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, Subset, TensorDataset

import lockstep
from lockstep.config import settings
from lockstep.config.request import Request
from lockstep.distributed import group
from lockstep.run import scripts, train_command
from lockstep_examples.data.mnist import FILES, MNIST
from lockstep_examples.data.scenes import Scenes
from lockstep_examples.detection.average_precision import AveragePrecision
from lockstep_examples.detection.network import build_detector
from lockstep_examples.detection.weights import load_weights
from lockstep_examples.models.classifier import Classifier
from lockstep_examples.models.denoiser import Denoiser

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
BATCH, RATE = 128, 1e-2


def experiment(spec, quality, *overrides, clock="epoch_clock"):
    """What train.py does, with its default logging and callbacks. A training value is averaged over the run."""
    config = Request("train", [*overrides, "output_dir=run"]).compose()
    with open_dict(config):
        config.callbacks = {"clock": {"_target_": f"timing.{clock}"}} | OmegaConf.to_container(config.callbacks)
    train_command.train(config, settings.resolve(config), scripts.Stages(), spec)
    group.current.barrier("rank 0 has written the results")
    history = csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    values = [float(row[quality]) for row in history if row[quality]]
    return {"seconds": typical(), "quality": mean(values) if quality.startswith("train") else values[-1]}


def adam_with_one_cycle(parameters, steps, fused):
    optimizer = torch.optim.AdamW(parameters, RATE, fused=fused)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=steps)


def without_lightning():
    """Importing it sets this variable, which slows every optimizer step."""
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    torch.manual_seed(0)


def bare_loop(spec, name, mnist, epochs):
    without_lightning()
    device, splits = spec.devices[0], MNIST(mnist).load()
    (x, y), (val_x, val_y) = ([tensor.to(device) for tensor in splits[split].tensors] for split in ("train", "val"))
    net = {"classifier": Classifier, "denoiser": Denoiser}[name]().net.to(device)
    optimizer, scheduler = adam_with_one_cycle(net.parameters(), epochs * -(-len(x) // BATCH), fused=True)

    def loss(x, y):
        return cross_entropy(net(x), y) if name == "classifier" else mse_loss(net(x + 0.2 * torch.randn_like(x)), x)

    def scores(x, y):
        if name == "classifier":
            return (net(x).argmax(1) == y).float()
        return -10 * (net(x + 0.2 * torch.randn_like(x)).clamp(0, 1) - x).square().mean((1, 2, 3)).log10()

    mark()
    for _ in range(epochs):
        for rows in torch.randperm(len(x), device=device).split(BATCH):
            optimizer.zero_grad()
            loss(x[rows], y[rows]).backward()
            optimizer.step()
            scheduler.step()
        with torch.no_grad():
            quality = torch.cat([*map(scores, val_x.split(BATCH), val_y.split(BATCH))]).mean().item()
        mark()
    return {"seconds": typical(), "quality": quality}


class UsualClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.accuracy = Classifier().net, torchmetrics.Accuracy("multiclass", num_classes=10)

    def training_step(self, batch, batch_idx):
        loss = cross_entropy(self.net(batch[0]), batch[1])
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log_dict({"val/loss": cross_entropy(logits, batch[1]), "val/accuracy": self.accuracy}, prog_bar=True)

    def configure_optimizers(self):
        optimizer, scheduler = adam_with_one_cycle(self.parameters(), self.trainer.estimated_stepping_batches, None)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def usual_recipe(spec, mnist, epochs, workers, batches=1.0):
    torch.manual_seed(0)
    Path("MNIST/raw").mkdir(parents=True)
    for name in FILES:
        packed = MNIST(mnist).find(name).read_bytes()
        Path("MNIST/raw", name).write_bytes(gzip.decompress(packed) if packed[:2] == b"\x1f\x8b" else packed)
    digits, kind = torchvision.datasets.MNIST(".", transform=torchvision.transforms.ToTensor()), spec.devices[0].type
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": kind == "cuda"}
    train, val = (Subset(digits, rows.tolist()) for rows in MNIST(mnist).split(len(digits), 1 / 12))
    trainer = pl.Trainer(
        accelerator=kind, devices=1, max_epochs=epochs, limit_train_batches=batches, callbacks=[epoch_clock()]
    )
    trainer.fit(UsualClassifier(), DataLoader(train, BATCH, True, **options), DataLoader(val, BATCH, **options))
    return {"seconds": typical(), "quality": trainer.callback_metrics["val/accuracy"].item()}


DETECTOR_STEPS = 40 if GPUS else 8
DETECTOR = (
    "experiment=faster_rcnn_small", "data.height=240", "data.width=320", "scheduler=none",
    f"data.train_size={4 * DETECTOR_STEPS}", "data.val_size=0", "data.test_size=0", "trainer.max_epochs=1",
    "trainer.log_every_n_steps=1",
)  # fmt: skip


def bare_detector(spec):
    without_lightning()
    device, config = spec.devices[0], Request("train", list(DETECTOR)).compose().model
    data = Scenes(train_size=4 * DETECTOR_STEPS, val_size=0, test_size=0, height=240, width=320, batch_size=4)
    data.setup("fit")
    options = {"min_size": config.min_size, "max_size": config.max_size, **config.options}
    net = build_detector(11, True, config.backbone, config.trainable_layers, list(config.anchor_sizes), options)
    load_weights(net, config.weights, [])
    net.to(device).train()
    optimizer, losses = torch.optim.AdamW(net.parameters(), 3e-4, fused=True), []
    for images, targets in data.train_dataloader():
        targets = [{key: target[key].to(device) for key in ("boxes", "labels")} for target in targets]
        optimizer.zero_grad()
        loss = sum(net([image.to(device) for image in images], targets).values())
        loss.backward()
        mark()
        optimizer.step()
        losses.append(loss.detach())
    return {"seconds": typical(), "quality": torch.stack(losses).mean().item()}


SYNTHETIC_STEPS = 20


def synthetic_net(kind):
    """Either "compute", with convolutions and few weights, or "weights", with 25 million of them and short steps."""
    torch.manual_seed(0)
    if kind == "compute":
        middle = [layer for _ in range(3) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())]
        return nn.Sequential(nn.Conv2d(1, 64, 3), *middle, nn.AvgPool2d(13), nn.Flatten(), nn.Linear(256, 10))
    hidden = nn.Linear(784, 4620), nn.ReLU(), nn.Linear(4620, 4620), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(4620, 10))


class Plain(pl.LightningModule):
    def __init__(self, net, logged=1):
        super().__init__()
        self.net, self.logged = net, logged

    def training_step(self, batch, batch_idx):
        loss = cross_entropy(self.net(batch[0]), batch[1])
        self.log_dict({f"loss {at}": loss for at in range(self.logged)})
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def synthetic_rows(count):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(count, 1, 28, 28, generator=generator), torch.randint(10, (count,), generator=generator)


def synthetic(spec, kind, batch, stock=False):
    x, y = synthetic_rows(batch * SYNTHETIC_STEPS)
    if stock and spec.size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // spec.size))  # as its own launcher would
    ours = lockstep.DDPStrategy if spec.strategy == "ddp" else lockstep.DPStrategy
    options = {"accelerator": spec.devices[0].type, "devices": len(spec.devices), "max_epochs": 1, **QUIET}
    trainer = pl.Trainer(strategy="ddp" if stock else ours(), callbacks=[step_clock()], **options)
    model = Plain(synthetic_net(kind))
    # Stock ddp takes the batch of one device, and shuffles even when asked not to.
    sampler = torch.utils.data.DistributedSampler(x, spec.size, spec.rank, shuffle=False) if stock else None
    trainer.fit(model, DataLoader(TensorDataset(x, y), batch // spec.size if stock else batch, sampler=sampler))
    with torch.no_grad():
        return {"seconds": typical(), "quality": cross_entropy(model.net(x[:batch]), y[:batch]).item()}


def meeting(spec, gathers=0, norm=False, sync=False):
    """The net that is bound by compute, with gathers after it or BatchNorm in it."""

    class Meeting(Plain):
        def training_step(self, batch, batch_idx):
            logits = self.net(batch[0])
            return (
                cross_entropy(logits, batch[1]) + sum(lockstep.gather_rows(logits).mean() for _ in range(gathers)) / 1e3
            )

    layers = [
        part
        for layer in synthetic_net("compute")
        for part in (layer, nn.BatchNorm2d(64))[: 1 + (norm and isinstance(layer, nn.ReLU))]
    ]
    strategy = (lockstep.DDPStrategy if spec.strategy == "ddp" else lockstep.DPStrategy)(sync_batchnorm=sync)
    options = {"accelerator": spec.devices[0].type, "devices": 2, "max_epochs": 1, **QUIET}
    loader = DataLoader(lockstep.TensorRows(*synthetic_rows(64 * SYNTHETIC_STEPS)), 64)
    pl.Trainer(strategy=strategy, callbacks=[step_clock()], **options).fit(Meeting(nn.Sequential(*layers)), loader)
    return {"seconds": typical()}


def unconnected(spec, batch):
    """The best that this machine allows: each process runs its share of a batch, and only waits for the others."""
    device = spec.own_devices[0]
    net, (x, y) = synthetic_net("compute").to(device), (each.to(device) for each in synthetic_rows(batch // spec.size))
    for _ in range(SYNTHETIC_STEPS):
        net.zero_grad()
        cross_entropy(net(x), y).backward()
        group.current.barrier("a step")
        mark()
    return {"seconds": typical()}


def traffic(spec, logged):
    """Collectives and bytes that rank 0 sends in a step."""
    counts = []
    count = pl.callbacks.LambdaCallback(on_before_optimizer_step=lambda *_: counts.append(group.current.traffic.copy()))
    options = {"accelerator": "cpu", "devices": spec.size, "max_epochs": 1, "callbacks": [count], **QUIET}
    loader = DataLoader(lockstep.TensorRows(*synthetic_rows(4 * BATCH)), BATCH)
    pl.Trainer(strategy=lockstep.DDPStrategy(), **options).fit(Plain(Classifier().net, logged), loader)
    return dict(counts[-1] - counts[-2])


class Noise(lockstep.DataModule):
    def __init__(self, rows: int, **kwargs):
        super().__init__(**kwargs)
        self.rows = rows

    def load(self):
        return {
            "train": lockstep.TensorRows(*synthetic_rows(self.rows)),
            "val": lockstep.TensorRows(*synthetic_rows(self.rows // 11)),
        }


def mean_average_precision(spec, ours):
    """2,000 pictures with 7 boxes and 50 detections each, in batches of 8."""
    torch.manual_seed(0)
    found, true = [], []
    for _ in range(2000):
        corners, labels, near = torch.rand(7, 2) * 400, torch.randint(1, 81, (7,)), torch.randint(7, (50,))
        boxes = torch.cat([corners, corners + 40 + torch.rand(7, 2) * 150], 1)
        other = torch.where(torch.rand(50) < 0.5, labels[near], torch.randint(1, 81, (50,)))
        found.append({"boxes": boxes[near] + torch.rand(50, 4) * 36 - 18, "scores": torch.rand(50), "labels": other})
        true.append(
            {
                "boxes": boxes,
                "labels": labels,
                "iscrowd": torch.zeros(7, dtype=torch.long),
                "area": torchvision.ops.box_area(boxes),
            }
        )
    metric = AveragePrecision([*map(str, range(81))]) if ours else torchmetrics.detection.MeanAveragePrecision()
    start = time.perf_counter()
    for at in range(0, 2000, 8):
        metric.update(found[at : at + 8], true[at : at + 8])
    quality = float(metric.compute()["map"])
    return {"seconds": time.perf_counter() - start, "quality": quality}
