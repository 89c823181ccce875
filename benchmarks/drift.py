"""How far rounding moves a fine-tune's test loss, on two thread counts and on two ranks, and what removes that.

It is one epoch of the ResNet-18 of fine_tune.py, on the CPU.

python benchmarks/drift.py BCCD_FOLDER
"""

import json
import sys
import tempfile
from pathlib import Path

from fine_tune import BACKBONE, SIZE, cut_out
from timing import run

from lockstep.config import settings
from lockstep.config.request import Request
from lockstep.launch.topology import WorkerSpec
from lockstep.run import scripts, train_command
from lockstep.tables import table

LAYOUTS = {
    "1 device, 1 thread": {"threads": 1},
    "1 device, 2 threads": {"threads": 2},
    "2 ranks, 1 thread each": {"threads": 1, "strategy": "ddp", "devices": 2},
}
SETTINGS = {
    "float32": [],
    "float32, seed=1": ["seed=1"],
    "float64": ["trainer.precision=64-true"],
    "float32, deterministic with 2 shards": ["trainer.deterministic=true", "data.shards=2"],
}


def fine_tune(spec: WorkerSpec, folder: Path, overrides: list[str]) -> dict[str, float]:
    """Train on the cells in `folder`, and return the run's metrics."""
    options = ["experiment=image_classifier", f"data.root={folder}", f"model.backbone=timm/{BACKBONE}"]
    options += [f"data.size={SIZE}", "trainer.max_epochs=1", "output_dir=run", *overrides]
    config = Request("train", options).compose()
    train_command.train(config, settings.resolve(config), scripts.Stages(), spec)
    if spec.rank != 0:
        return {}
    return json.loads(Path("run/metrics.json").read_text())


if __name__ == "__main__":
    rows = [["test loss (accuracy)", *LAYOUTS]]
    with tempfile.TemporaryDirectory() as scratch:
        cut_out(Path(sys.argv[1]), Path(scratch))
        for name, overrides in SETTINGS.items():
            row = [name]
            for layout in LAYOUTS.values():
                metrics = run(fine_tune, Path(scratch), overrides, gpu=False, **layout)
                row.append(f"{metrics['test/loss']:.9f} ({metrics['test/accuracy']:.3f})")
            rows.append(row)
    print(table(rows))
