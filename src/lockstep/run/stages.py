"""The stages that training and evaluation share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from omegaconf import DictConfig

from lockstep import tables
from lockstep.config import settings
from lockstep.config.settings import Config
from lockstep.datamodule import DataModule
from lockstep.distributed import group
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import is_overridden, pl
from lockstep.messages import UsageError
from lockstep.module import Module
from lockstep.run_folder import folder
from lockstep.run_folder.provenance import redacted

_MAY_DIFFER_BY_NODE = ("trainer.gpus", "trainer.devices", "data.num_workers", "data.root", "data.path")


@contextmanager
def in_run_folder(unresolved: DictConfig, spec: WorkerSpec) -> Iterator[Config]:
    """Rank 0 claims the folder, and every rank resolves the config with it."""
    with ExitStack() as stack:
        config, path = settings.resolve(unresolved), None
        _check_nodes_agree(config, spec)
        if spec.rank == 0:
            claim = folder.claim(config["output_dir"], config["name"], config.get("resume", False), "resume" in config)
            path = str(stack.enter_context(claim))
        unresolved.output_dir = group.current.broadcast("the run folder", path)
        yield settings.resolve(unresolved)


def _check_nodes_agree(config: Config, spec: WorkerSpec) -> None:
    own = {key: value for key, value in settings.flatten(redacted(config)).items() if key not in _MAY_DIFFER_BY_NODE}
    first, *others = group.current.exchange("the check of configs", own | {"devices per node": len(spec.devices)})
    for rank, other in enumerate(others, 1):
        if differing := settings.differences(first, other):
            raise UsageError(
                f"Ranks 0 and {rank} have different configs: {differing}. Give all nodes the same command."
            )


@contextmanager
def logging_to(loggers: list[Any], config: Config) -> Iterator[None]:
    succeeded = False
    try:
        for logger in loggers:
            logger.log_hyperparams(redacted(config))
        yield
        succeeded = True
    finally:
        for logger in loggers:
            if hasattr(logger, "finish"):
                logger.finish(succeeded)


def can_measure(stage: str, model: pl.LightningModule, data: Any) -> bool:
    """Whether there is data for "val" or "test", and a step for it."""
    step = "validation_step" if stage == "val" else "test_step"
    if isinstance(model, Module):
        steps = is_overridden(step, model, Module) or is_overridden("evaluation_step", model, Module)
    else:
        steps = is_overridden(step, model)
    if isinstance(data, DataModule) and not is_overridden(f"{stage}_dataloader", data, DataModule):
        return steps and stage in data.splits
    return steps and is_overridden(f"{stage}_dataloader", data or model)


def measure(stage: str, trainer: Any, model: pl.LightningModule, data: Any) -> dict[str, float]:
    if not can_measure(stage, model, data) or getattr(trainer, f"limit_{stage}_batches") == 0:
        return {}
    run, loop = (trainer.validate, trainer.validate_loop) if stage == "val" else (trainer.test, trainer.test_loop)
    run(model, datamodule=data, verbose=False)
    return {**loop.values, f"{stage}/samples": loop.samples}


def show(values: dict[str, float], config: Config) -> None:
    print(
        f"\n{tables.results(values)}\n" if values else "", f"Run folder: {config['output_dir']}", sep="\n", flush=True
    )
