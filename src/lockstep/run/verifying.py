"""`lockstep verify`: the comparison of layouts, for an experiment's config."""

from lockstep import notice
from lockstep.config import build
from lockstep.launch import WorkerSpec
from lockstep.lightning_api import pl
from lockstep.run_folder.plain import Config
from lockstep.trainer import shard_count
from lockstep.verification import Subject, compare_layouts

# The Trainer's options that change what is computed. The comparison sets the others.
_SHAPE_THE_RESULT = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "sync_batchnorm")


def verify_experiment(config: Config) -> int:
    """Print the report, and return the exit status."""
    config["trainer"]["precision"] = "64-true"

    def make(spec: WorkerSpec) -> tuple[pl.LightningModule, Config]:
        data = build.data(config)
        from_data = build.load(data, spec)
        model = build.model(config, from_data)
        if spec.rank == 0:
            build.load_starting_weights(model, config, from_data)
        return model, {"datamodule": data}

    shards = shard_count.pinned(config["data"]["shards"])
    options = {key: value for key, value in config["trainer"].items() if key in _SHAPE_THE_RESULT}
    pinned = f", with {shards} pinned shards" if shards else ""
    notice(f"Training {config['name']} for a few steps in float64 on each layout, on the CPU{pinned}.")
    report = compare_layouts(Subject(make, shards, config["seed"], options))
    print(f"\n{report}")
    return 0 if report.ok else 1
