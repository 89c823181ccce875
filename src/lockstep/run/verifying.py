"""`lockstep verify`: the comparison, for an experiment's config."""

from typing import Any

from omegaconf import DictConfig

from lockstep.config import build, settings
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import pl
from lockstep.messages import notice
from lockstep.verification.compare import compare
from lockstep.verification.trials import Subject

_SHAPE_THE_RESULT = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "sync_batchnorm")


def verify_experiment(unresolved: DictConfig) -> int:
    config = settings.resolve(unresolved)
    config["trainer"]["precision"] = "64-true"

    def make(spec: WorkerSpec) -> tuple[pl.LightningModule, dict[str, Any]]:
        data = build.data(config)
        from_data = build.load(data, spec)
        model = build.model(config, from_data)
        if spec.rank == 0:
            build.load_starting_weights(model, config, from_data)
        return model, {"datamodule": data}

    shards = None if config["data"]["shards"] == "auto" else config["data"]["shards"]
    options = {key: value for key, value in config["trainer"].items() if key in _SHAPE_THE_RESULT}
    pinned = f", with {shards} pinned shards" if shards else ""
    notice(f"Training {config['name']} for a few steps in float64 on each layout, on the CPU{pinned}.")
    report = compare(Subject(make, shards, config["seed"], options))
    print(f"\n{report}")
    return int(not report.ok)
