"""An epoch that is mostly loading, on two ranks, against stock Lightning's ddp with the same total of workers.

python benchmarks/loading.py [NAME ...] [--repeats 3]
"""

import argparse
import io
import random
import threading
import time
from contextlib import suppress
from functools import partial
from statistics import median

import numpy as np
import psutil
import pytorch_lightning as pl
import tokenizers
import torch
import torch.distributed as dist
import transformers as hf
from PIL import Image
from sides import QUIET
from timing import epoch_clock, in_turns, run, typical
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info
from torchvision.transforms import v2

import lockstep
from lockstep.tables import table

EPOCHS = 5
DECODE = v2.Compose([v2.RandomResizedCrop(224), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()])


class Work(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


class Photos(Dataset):
    """JPEGs of ImageNet's usual size."""

    def __init__(self, count):
        self.count = count
        coarse = np.random.default_rng(0).integers(256, size=(94, 125, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
        self.jpeg = file.getvalue()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return DECODE(Image.open(io.BytesIO(self.jpeg))), index % 10


class PhotoStream(IterableDataset):
    """It splits itself by rank and by worker, as WebDataset does."""

    def __init__(self, count):
        self.photos = Photos(count)

    def __iter__(self):
        worker = get_worker_info()
        own = range(len(self.photos))[dist.get_rank() :: dist.get_world_size()][worker.id :: worker.num_workers]
        return map(self.photos.__getitem__, own)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(2000, 64), nn.Linear(64, 10)

    def forward(self, tokens):
        return self.head(self.words(tokens["input_ids"]).mean(1))


def small_convnet():
    return nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def mixup(ranks, batch=64, workers=1):
    """`ranks` is the number that the loader has to divide its batch and its workers by."""
    mix = v2.MixUp(num_classes=10)
    options = {"collate_fn": lambda samples: mix(*default_collate(samples)), "num_workers": workers, "shuffle": True}
    return small_convnet(), DataLoader(Photos(1024), batch // ranks, **options)


def tokenising(ranks):
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnop", k=draw.randint(2, 9))) for _ in range(5000)]
    texts = [(" ".join(draw.choices(words, k=draw.randint(100, 300))), at % 10) for at in range(3072)]
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(words, 2000, special_tokens=["<pad>"], show_progress=False)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, pad_token="<pad>")

    def collate(samples):
        options = {"padding": True, "truncation": True, "max_length": 512, "return_tensors": "pt"}
        return tokenizer([text for text, _ in samples], **options), torch.tensor([label for _, label in samples])

    return Bag(), DataLoader(texts, 64 // ranks, shuffle=True, collate_fn=collate, num_workers=1)


def stream(ranks):
    return small_convnet(), DataLoader(PhotoStream(1024), 64 // ranks, num_workers=2 // ranks)


WORK = {"mixup": mixup, "mixup-large": partial(mixup, batch=256, workers=2), "tokenising": tokenising, "stream": stream}


def watch_memory(peak):
    """Of this process and its workers. Pages that they share count once."""
    while True:
        with suppress(psutil.Error):
            family = [psutil.Process(), *psutil.Process().children()]
            peak[0] = max(peak[0], sum(each.memory_full_info().pss for each in family))
        time.sleep(0.02)


def side(spec, name, stock, for_memory=False):
    """Watching the memory takes time, so that is a run of its own."""
    torch.manual_seed(0)
    net, loader = WORK[name](spec.size if stock else 1)
    peak = [0]
    if for_memory:
        threading.Thread(target=watch_memory, args=(peak,), daemon=True).start()
    strategy = pl.strategies.DDPStrategy(gradient_as_bucket_view=True) if stock else lockstep.DDPStrategy()
    options = {"accelerator": spec.devices[0].type, "devices": spec.size, "max_epochs": 2 if for_memory else EPOCHS}
    pl.Trainer(strategy=strategy, callbacks=[epoch_clock()], **options, **QUIET).fit(Work(net), loader)
    return {"peak": peak[0] / 2**20} if for_memory else {"seconds": typical()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORK))
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    rows = [["", "Lockstep, s", "stock, s", "ratio", "Lockstep, MB", "stock, MB", "ratio"]]
    for name in given.names:
        sides = [partial(run, side, name, stock, strategy="ddp", devices=2, threads=1) for stock in (False, True)]
        pairs = [in_turns(sides) for _ in range(given.repeats)]
        times = [f"{median(each['seconds'] for each in results):.2f}" for results in zip(*pairs, strict=True)]
        ratio = median(ours["seconds"] / stock["seconds"] for ours, stock in pairs)
        ours, stock = (in_turns([partial(each, for_memory=True)])[0]["peak"] for each in sides)
        rows.append([name, *times, f"{ratio:.2f}×", f"{ours:.0f}", f"{stock:.0f}", f"{ours / stock:.2f}×"])
    print(table(rows))


if __name__ == "__main__":
    main()
