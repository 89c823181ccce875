"""What a training and an evaluation have in common: a folder, a config, loggers and results."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lockstep import UsageError, evaluating, launch, tables
from lockstep.config import build, settings
from lockstep.evaluating import Data, Split
from lockstep.files import within_memory
from lockstep.launch import WorkerSpec
from lockstep.lightning_api import pl
from lockstep.loggers import History, failure_reported, guarded
from lockstep.run_folder.plain import Config
from lockstep.run_folder.secrets import redacted
from lockstep.trainer.shard_count import Shards


class Run:
    """One run of a command, as one of its processes sees it. Under ddp every rank has one, and makes the same calls."""

    def __init__(self, config: Config, spec: WorkerSpec) -> None:
        self.config = config  # resolved, as plain dicts and lists
        self.folder = Path(config["output_dir"])
        self.results: dict[str, float] = {}  # what metrics.json gets, and the closing table
        self.is_global_zero = spec.rank == 0  # whether this process is the one to write files
        self._spec = spec
        self._model_args: Config = {}  # those that come from the data
        self._loggers: list[pl.loggers.Logger] = []
        self._started_loggers: list[pl.loggers.Logger] = []
        self._guards = ExitStack()
        self._measured: list[str] = []  # the names under which validations and tests have put their results

    def build_callbacks(self) -> list[pl.Callback]:
        """Return new callbacks: those under `callbacks` in the config."""
        return build.callbacks(self.config)

    def build_loggers(self) -> list[pl.loggers.Logger]:
        """Return the loggers under `logger` in the config. Each call gives the same ones, so a run has one history."""
        if not self._loggers:
            self._loggers = build.loggers(self.config)
        return list(self._loggers)

    def validate(
        self, trainer: pl.Trainer, model: pl.LightningModule, data: Data, name: str | None = None
    ) -> dict[str, float]:
        """Validate, as `test` tests."""
        return self._note(self._measure("val", trainer, model, data), "val", name)

    def test(
        self, trainer: pl.Trainer, model: pl.LightningModule, data: Data, name: str | None = None
    ) -> dict[str, float]:
        """Test, if there is data and a step for that, and return the logged values.

        `results` gets them too. With a `name` such as "pruned", it gets "pruned/loss" in place of "test/loss".
        """
        return self._note(self._measure("test", trainer, model, data), "test", name)

    def _measure(self, split: Split, trainer: pl.Trainer, model: pl.LightningModule, data: Data) -> dict[str, float]:
        return evaluating.measure(split, trainer, model, data)

    def _note(self, values: dict[str, float], split: Split, name: str | None) -> dict[str, float]:
        """Add the values to `results`, and return them."""
        column = name or split
        if column in self._measured:
            raise UsageError(
                f"The run has results under {column!r} already, which this stage would overwrite. "
                'Give each a name of its own, as in run.test(trainer, model, data, name="before").'
            )
        self._measured.append(column)
        for key, value in values.items():
            if name:
                key = f"{name}/{key.removeprefix(f'{split}/')}"
            self.results[key] = value
        return values

    @property
    def _history(self) -> History:
        return next(logger for logger in self.build_loggers() if isinstance(logger, History))

    @property
    def _device_count(self) -> int:
        return len(self._spec.devices) * self._spec.tasks.nodes

    def _trainer(
        self, callbacks: Sequence[pl.Callback], loggers: Sequence[pl.loggers.Logger], shards: Shards, options: Config
    ) -> pl.Trainer:
        """Build a Trainer, with `options` in place of the config's, and start its loggers."""
        if self._history not in loggers:
            loggers = [*loggers, self._history]
        config = self.config | {"trainer": self.config["trainer"] | options}
        trainer = build.trainer(config, self._spec, callbacks, loggers, shards)
        for logger in loggers:
            if logger not in self._started_loggers:
                self._start(logger)
        return trainer

    def _start(self, logger: pl.loggers.Logger) -> None:
        self._started_loggers.append(logger)
        with launch.watchdog_held():  # W&B has its own deadlines, here and for the upload
            logger.log_hyperparams(redacted(self.config))
        self._guards.enter_context(guarded([logger]))

    @contextmanager
    def _closing_loggers(self) -> Iterator[None]:
        """Wraps the stages. Afterwards it tells each logger that has a `finish` whether they succeeded."""
        succeeded = False
        try:
            with self._guards:
                yield
            succeeded = True
            launch.stop_deferring_signals()  # all is saved, so a signal need not wait for an upload
        finally:
            for logger in self._started_loggers:
                if hasattr(logger, "finish"):
                    with failure_reported(logger), launch.watchdog_held():
                        logger.finish(succeeded)

    def show_results(self) -> None:
        """For the command: print the closing table."""
        if self.is_global_zero:
            table = tables.results(self.results, columns=["val", "test", *self._measured])
            print(f"\n{table}\n" if self.results else "")
            print(f"Run folder: {self.config['output_dir']}", flush=True)


def load_data(
    config: Config, spec: WorkerSpec, state: Config | None = None, split_record: Config | None = None
) -> tuple[Data, Config]:
    """Return the data module with its data loaded, and the model's arguments that come from it.

    `state` and `split_record` are a checkpoint's. All ranks call this together.
    """
    advice = "Use a part of it, or run with more memory. Under ddp, each rank reads all of it."
    with within_memory(_describe_source(config["data"]), advice):
        data = build.data(config, state, split_record)
        return data, build.load(data, spec)


def _describe_source(options: Config) -> str:
    """Name the files that the data's options point to, for the message that they do not fit into memory."""
    sources = []
    for key, value in options.items():
        if not (settings.names_a_file(key) and isinstance(value, str)):
            continue
        if Path(value).is_file():
            sources.append(f"{value} ({Path(value).stat().st_size / 2**20:,.0f} MB)")
        else:
            sources.append(value)
    return " and ".join(sources) or "the data"
