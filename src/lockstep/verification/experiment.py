"""`lockstep verify`: the comparison, for an experiment's config."""

from typing import Any

import pytorch_lightning as pl
from omegaconf import DictConfig

from lockstep.messages import notice
from lockstep.run import build, settings
from lockstep.run.topology import Place
from lockstep.verification.compare import compare
from lockstep.verification.trials import Subject

_SHAPE_THE_RESULT = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")


def verify_experiment(unresolved: DictConfig) -> int:
    config = settings.resolve(unresolved)
    config["trainer"]["precision"] = "64-true"

    def make(place: Place) -> tuple[pl.LightningModule, dict[str, Any]]:
        data = build.data(config)
        model = build.model(config, build.load(data, place))
        if place.rank == 0:
            build.load_starting_weights(model, config)
        return model, {"datamodule": data}

    shards = config["data"]["shards"]
    options = {key: value for key, value in config["trainer"].items() if key in _SHAPE_THE_RESULT}
    pinned = f", with {shards} pinned shards" if shards else ""
    notice(f"Training {config['name']} for a few steps in float64 on each layout, on the CPU{pinned}.")
    report = compare(Subject(make, shards, config["seed"], options))
    print(f"\n{report}")
    return int(not report.ok)
