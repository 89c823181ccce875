"""Fine-tunes ResNet-18 on single cells cut out of BCCD, with train.py and with a plain loop of the same recipe.

python benchmarks/fine_tune.py BCCD_FOLDER
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import timm
import torch
from PIL import Image
from timing import run
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from lockstep.config import settings
from lockstep.config.request import Request
from lockstep.run import scripts, train_command
from lockstep.tables import table

BACKBONE, SIZE, EPOCHS, SEEDS, CELLS_OF_A_KIND = "resnet18.a1_in1k", 64, 4, (0, 1), 2


def cut_out(bccd, folder):
    """By BCCD's own splits. At most two cells of a kind from each photograph, or nearly all would be red ones."""
    for split in ("train", "val", "test"):
        for name in (bccd / f"ImageSets/Main/{split}.txt").read_text().split():
            picture = Image.open(bccd / f"JPEGImages/{name}.jpg")
            for cell in ElementTree.parse(bccd / f"Annotations/{name}.xml").iter("object"):
                box = [int(cell.findtext(f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax")]
                (kind := folder / split / cell.findtext("name")).mkdir(parents=True, exist_ok=True)
                if (count := len(list(kind.glob(f"{name}-*")))) < CELLS_OF_A_KIND and box[2] > box[0]:
                    picture.crop(box).save(kind / f"{name}-{count}.png")


def ours(spec, folder, seed):
    start = time.perf_counter()
    options = ["experiment=image_classifier", f"data.root={folder}", f"model.backbone=timm/{BACKBONE}"]
    options += [f"data.size={SIZE}", f"trainer.max_epochs={EPOCHS}", f"seed={seed}", "output_dir=run"]
    config = Request("train", options).compose()
    train_command.train(config, settings.resolve(config), scripts.Stages(), spec)
    accuracy = json.loads(Path("run/metrics.json").read_text())["test/accuracy"]
    return {"accuracy": accuracy, "seconds": time.perf_counter() - start}


def plain(spec, folder, seed):
    start, device = time.perf_counter(), spec.devices[0]
    torch.manual_seed(seed)
    net = timm.create_model(BACKBONE, pretrained=True, num_classes=3).to(device)
    last = v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(net.default_cfg["mean"], net.default_cfg["std"])
    varied = v2.Compose([v2.RandomResizedCrop(SIZE, (0.5, 1)), v2.RandomRotation(10), v2.ColorJitter(0.2, 0.2), *last])
    centred = v2.Compose([v2.Resize(round(SIZE / 0.875)), v2.CenterCrop(SIZE), *last])
    loader = DataLoader(ImageFolder(folder / "train", varied), 32, shuffle=True)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=EPOCHS * len(loader))

    @torch.no_grad()
    def accuracy(split):
        batches = DataLoader(ImageFolder(folder / split, centred), 32)
        return torch.cat([net.eval()(x.to(device)).argmax(1).cpu() == y for x, y in batches]).float().mean().item()

    best = -1
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net.train()(x.to(device)), y.to(device), label_smoothing=0.1).backward()
            optimizer.step()
            scheduler.step()
        if (score := accuracy("val")) > best:
            best = score
            torch.save(net.state_dict(), "best.pt")
    net.load_state_dict(torch.load("best.pt"))
    return {"accuracy": accuracy("test"), "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    rows = [["", "seed", "test accuracy", "seconds"]]
    with tempfile.TemporaryDirectory() as scratch:
        cut_out(Path(sys.argv[1]), folder := Path(scratch))
        print({split.name: len(list(split.glob("*/*"))) for split in folder.iterdir()})
        for seed in SEEDS:
            for name, side in (("train.py", ours), ("plain loop", plain)):
                result = run(side, folder, seed)
                rows.append([name, seed, f"{result['accuracy']:.3f}", round(result["seconds"])])
    print(table(rows))
