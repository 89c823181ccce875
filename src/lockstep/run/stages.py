"""The stages that training and evaluation share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from lockstep import tables
from lockstep.config import build, settings
from lockstep.config.settings import Config
from lockstep.datamodule import DataModule
from lockstep.distributed import group, processes, watchdog
from lockstep.files import within_memory
from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import is_overridden, pl
from lockstep.loggers.guard import failure_reported, guarded
from lockstep.messages import UsageError, notice
from lockstep.module import Module
from lockstep.run_folder import folder, paths
from lockstep.run_folder.secrets import redacted

DATA_FAILED = ".data-failed"  # in the folder of a trial that could not load its data
PROFILE_LINES = 32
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
        config = settings.resolve(unresolved)
        paths.check_writes_at_home(settings.flatten(config))
        yield config


def _check_nodes_agree(config: Config, spec: WorkerSpec) -> None:
    own = {key: value for key, value in settings.flatten(redacted(config)).items() if key not in _MAY_DIFFER_BY_NODE}
    first, *others = group.current.all_gather_object(
        "the check of configs", own | {"devices per node": len(spec.devices)}
    )
    for rank, other in enumerate(others, 1):
        if differing := settings.differences(first, other):
            raise UsageError(
                f"Ranks 0 and {rank} have different configs: {differing}. Give all nodes the same command."
            )


def load_data(
    config: Config, state: dict | None, spec: WorkerSpec, split_record: dict | None = None
) -> tuple[Any, dict[str, Any]]:
    """The data module, with `state` from a checkpoint if any, and the model's arguments that come from it."""
    options = config["data"]
    source = next((options[key] for key in ("images", "path", "root") if options.get(key)), "the data")
    if Path(str(source)).is_file():
        source = f"{source} ({Path(source).stat().st_size / 2**20:,.0f} MB)"
    with within_memory(source, "Use a part of it, or run with more memory. Under ddp, each rank reads all of it."):
        data = build.data(config, state, split_record)
        return data, build.load(data, spec)


@contextmanager
def telling_the_sweep(config: Config) -> Iterator[None]:
    """Wraps the loading of the data. If that fails, the trials with the same data need not start."""
    mark = Path(config["output_dir"], DATA_FAILED)
    mark.unlink(missing_ok=True)
    try:
        yield
    except Exception:
        if config.get("sweep"):
            with suppress(OSError):
                mark.touch()
        raise


@contextmanager
def logging_to(loggers: list[Any], config: Config) -> Iterator[None]:
    succeeded = False
    try:
        for logger in loggers:
            with watchdog.held():  # W&B has its own deadlines, here and for the upload
                logger.log_hyperparams(redacted(config))
        with guarded(loggers):
            yield
        succeeded = True
        processes.deferring = False  # all is saved, so a signal need not wait for an upload
    finally:
        for logger in loggers:
            if hasattr(logger, "finish"):
                with failure_reported(logger), watchdog.held():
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
    end_stage()
    return {**loop.values, f"{stage}/samples": loop.samples}


def end_stage() -> None:
    """Call after a Trainer's run. Its last hooks may still ask rank 0 for weights. See Note [One copy of the model]."""
    group.current.all_gather_object("the end of a stage")


def show_profile(trainer: Any) -> None:
    """The top of the training's table. Each rank has written its own."""
    folder = trainer.profiler.dirpath
    if folder and trainer.is_global_zero and (files := sorted(Path(folder).glob("fit-*.txt"))):
        top = "\n".join(files[0].read_text().strip().splitlines()[:PROFILE_LINES])
        notice(f"\n{top}\n\nEach rank's whole report, and any traces, are in {folder}.")


def show(values: dict[str, float], config: Config) -> None:
    """The closing summary."""
    print(f"\n{tables.results(values)}\n" if values else "", flush=True)
    print(f"Run folder: {config['output_dir']}", flush=True)
