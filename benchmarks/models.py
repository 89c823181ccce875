"""A ddp step of real models on two ranks, against stock Lightning's ddp. The classifier runs on one device.

python benchmarks/models.py [NAME ...] [--repeats 3]
"""

import argparse
from functools import partial
from statistics import median

import pytorch_lightning as pl
import torch
import torchvision
import transformers as hf
from sides import BATCH, QUIET, UsualClassifier, synthetic_rows
from timing import in_turns, run, step_clock, typical
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import lockstep
from lockstep.config.request import Request
from lockstep.tables import table
from lockstep_examples.data.scenes import Scenes
from lockstep_examples.models.faster_rcnn import FasterRCNN


class Work(pl.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


def gpt2(width, layers, length, dropout=0.0, steps=14, compiled=False):
    rates = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), dropout)
    net = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=1000, n_embd=width, n_layer=layers, n_head=4, **rates))
    work = Work(torch.compile(net) if compiled else net, lambda net, x: net(input_ids=x, labels=x).loss)
    return work, torch.randint(1000, (16 * steps, length)), 16, None


def resnet():
    net = torchvision.models.resnet18(num_classes=10)
    work = Work(net, lambda net, x: cross_entropy(net(x), torch.zeros(len(x), dtype=torch.long)))
    return work, torch.randn(16 * 14, 3, 128, 128), 16, None


def detector(plain):
    """Ours, which declares its heads `per_shard`, or the torchvision network inside it with no declaration."""
    data = Scenes(train_size=4 * 8, val_size=0, test_size=0, height=240, width=320)
    data.setup("fit")
    options = dict(Request("train", ["experiment=faster_rcnn_small"]).compose().model)
    work = FasterRCNN(**data.model_args(), **{key: value for key, value in options.items() if key != "_target_"})
    if plain:
        options = {"weights_backbone": None, "num_classes": 11, "min_size": 240, "max_size": 320}
        net = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_fpn(**options)
        work = Work(net, lambda net, batch: sum(net(*batch).values()))
    work.configure_optimizers = lambda: torch.optim.SGD(work.parameters(), 1e-4)
    return work, data.splits["train"], 4, data.collate


WORK = {
    "gpt2": (partial(gpt2, 256, 4, 128), 1.05),
    "gpt2-dropout": (partial(gpt2, 256, 4, 128, 0.1), 1.15),
    "resnet18": (resnet, 1.1),
    "tiny-gpt2": (partial(gpt2, 16, 12, 4, steps=60), 1.8),
    "tiny-gpt2-compiled": (partial(gpt2, 16, 12, 4, steps=60, compiled=True), 1.4),
    "classifier": (None, 1.1),
    "detector": (partial(detector, False), 1.1),
    "torchvision-detector": (partial(detector, True), None),
}


def side(spec, name, stock):
    torch.manual_seed(0)
    work, rows, batch, collate = WORK[name][0]()
    strategy = pl.strategies.DDPStrategy(gradient_as_bucket_view=True) if stock else lockstep.DDPStrategy()
    options = {"accelerator": spec.devices[0].type, "devices": spec.size, "max_epochs": 1, "limit_val_batches": 0}
    trainer = pl.Trainer(strategy=strategy, callbacks=[step_clock()], **options, **QUIET)
    trainer.fit(work.train(), DataLoader(rows, batch // spec.size if stock else batch, collate_fn=collate))
    return {"seconds": typical()}


def classifier(spec, name, stock):
    """On one device, with batches of MNIST's size that lie ready in a list."""
    torch.manual_seed(0)
    x, y = synthetic_rows(BATCH * 400)
    strategy = "auto" if stock else lockstep.DPStrategy()
    options = {"accelerator": spec.devices[0].type, "devices": 1, "max_epochs": 1, "limit_val_batches": 0}
    trainer = pl.Trainer(strategy=strategy, callbacks=[step_clock()], **options, **QUIET)
    trainer.fit(UsualClassifier(), DataLoader(list(zip(x.split(BATCH), y.split(BATCH), strict=True)), None))
    return {"seconds": typical()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORK))
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    rows = [["", "Lockstep, ms", "stock, ms", "ratio", "target", "peak memory"]]
    for name in given.names:
        function, layout = (classifier, {}) if name == "classifier" else (side, {"strategy": "ddp", "devices": 2})
        sides = [partial(run, function, name, stock, threads=1, **layout) for stock in (False, True)]
        pairs = [in_turns(sides) for _ in range(given.repeats)]
        times = [f"{1000 * median(each['seconds'] for each in results):.1f}" for results in zip(*pairs, strict=True)]
        time, memory = (f"{median(a[key] / b[key] for a, b in pairs):.2f}×" for key in ("seconds", "memory"))
        rows.append([name, *times, time, WORK[name][1] or "", memory])
    print(table(rows))


if __name__ == "__main__":
    main()
