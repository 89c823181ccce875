"""Weights & Biases: one run per training, continued on resume, and never a login prompt."""

import os
import shlex
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from PIL import Image

from lockstep.distributed import stop_signals
from lockstep.files import write_atomically
from lockstep.lightning_api import pl, rank_zero_only
from lockstep.loggers.wandb_table import table_of
from lockstep.messages import UsageError, notice

if TYPE_CHECKING:
    import wandb

UPLOAD_SECONDS = 300  # for the final upload, unless the client's `finish_timeout` is set
HURRIED_SECONDS = 5  # for that of a run that has failed or was told to stop
TABLE_SECONDS = 20  # for the server to take a table
FLUSH_SECONDS = 0.02  # how often the client's helper process writes its file. Its own 15 s would be lost at a kill.
# The client would store the command line and the terminal's output, where a secret may stand.
PRIVATE = {"quiet": True, "console": "off", "x_disable_meta": True, "disable_git": True}


@runtime_checkable
class HasWandbMedia(Protocol):
    """A model whose outputs W&B can show better than in a table, as it can a detector's boxes."""

    def wandb_media(self, outputs: Any) -> Mapping[str, object]:
        """Return what to log for the first rows of the evaluation's outputs, such as `wandb.Image`s, by name.

        It takes the place of the table of predictions, unless it is empty.
        """


class WeightsAndBiases(pl.loggers.WandbLogger):
    """`log_model=True` stores the best checkpoint as an artifact. Other arguments go to `wandb.init`."""

    def __init__(self, save_dir: str | Path, offline: bool = False, log_model: bool = False, **kwargs: Any) -> None:
        self.folder = Path(save_dir)
        self.log_best = log_model
        options = {key: value for key, value in kwargs.items() if value is not None}
        options.setdefault("id", self._run_id())
        self._offline_wanted = offline
        self._mode_wanted = options.pop("mode", None)
        settings = options.pop("settings", {})
        if not isinstance(settings, Mapping):  # a `wandb.Settings`
            settings = settings.model_dump(exclude_unset=True)
        self._settings = dict(settings)
        self._table_upload: Future[object] | None = None  # the latest
        super().__init__(save_dir=save_dir, **options)  # with resume="allow", which an offline run records too
        self._wandb_init.pop("anonymous")  # Lightning always passes it, and the client warns about it

    @rank_zero_only
    def _run_id(self) -> str:
        """Return the id, which the run folder keeps, so that a run killed before its first checkpoint continues."""
        path = self.folder / "wandb" / "run_id"
        if not path.is_file():
            write_atomically(path, os.urandom(6).hex())
        return path.read_text()

    @property
    def experiment(self) -> "wandb.Run":
        """The client's run. It starts at the first use, offline if it cannot start online."""
        if self._experiment is None and rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            self._start()
        return super().experiment

    @property
    def _how_to_upload(self) -> str:
        return shlex.join(["wandb", "sync", "--include-online", str(self.folder / "wandb")])

    def _start(self) -> None:
        import wandb

        if wandb.run is not None:  # the script has started one, and Lightning adopts it
            return
        earlier_runs = set(self.folder.glob("wandb/run-*"))
        reason = ""
        first_step = ""
        try:
            # The client knows what `wandb login`, `wandb offline` and `wandb disabled` wrote, and the environment.
            mode = self._mode_wanted or wandb.setup(wandb.Settings(**self._settings)).settings.mode
            stays_offline = self._offline_wanted or mode in ("offline", "dryrun")
            if mode == "disabled" or (not stays_offline and wandb.login(prompt=False, verify=False)):
                self._start_as(mode)
                return
            if not stays_offline:
                reason = ", since nobody is logged in"
                first_step = "wandb login, then "
        except Exception as error:
            reason = f", since it could not start online ({_first_line(error)})"
            _in_background(wandb.teardown, HURRIED_SECONDS)  # its helper process would keep the id in use
            for failed in set(self.folder.glob("wandb/run-*")) - earlier_runs:  # `wandb sync` would trip over it
                shutil.rmtree(failed, ignore_errors=True)
        self._start_offline(f"W&B is offline{reason}. To upload the run: {first_step}{self._how_to_upload}")

    def _start_offline(self, announcement: str) -> None:
        import wandb

        try:
            self._start_as("offline")
        except (TypeError, ValueError, wandb.errors.UsageError) as error:
            raise UsageError(f"The settings of the W&B logger are not valid: {_first_line(error)}") from error
        except Exception as error:
            notice(f"Warning: W&B cannot start ({_first_line(error)}), so the run goes on without it.")
            self._start_as("disabled")
        else:
            notice(announcement)

    def _start_as(self, mode: str) -> None:
        import wandb

        finish_timeout = 0.0
        if mode != "disabled":
            finish_timeout = wandb.setup().settings.finish_timeout or UPLOAD_SECONDS
        defaults = {
            **PRIVATE,
            "silent": mode == "offline",
            "finish_timeout": finish_timeout,
            "finish_timeout_raises": True,
            "x_transaction_log_flush_interval": FLUSH_SECONDS,
        }
        self._wandb_init.update(mode=mode, settings=defaults | self._settings)
        _ = super().experiment  # Lightning calls `wandb.init` when this is first read

    @rank_zero_only
    def log_samples(
        self, stage: str, picture: Image.Image, outputs: object, module: pl.LightningModule, step: int
    ) -> None:
        """Log the picture that was drawn of `outputs`, and the outputs as the module's own media or as a table."""
        import wandb

        logged: dict[str, Any] = {f"{stage}/pictures": wandb.Image(picture)}
        media = module.wandb_media(outputs) if isinstance(module, HasWandbMedia) else {}
        for name, value in media.items():
            logged[f"{stage}/{name}"] = value
        self.log_metrics(logged, step)
        if not media:
            self._log_table(f"{stage}/predictions", outputs, step)

    def _log_table(self, key: str, outputs: object, step: int) -> None:
        """Unlike numbers and pictures, a table is an artifact, and the client waits for the server to take it."""
        if self._table_upload is not None and self._table_upload.running():
            return
        table = table_of(outputs)
        if table is None:
            return
        logged: dict[str, Any] = {key: table}
        self._table_upload = _in_background(partial(super().log_metrics, logged, step), TABLE_SECONDS)
        if self._table_upload.running():
            notice("Warning: W&B does not answer, so it gets no tables of predictions for now.", once=True)
        else:
            self._table_upload.result()  # raises what the client raised

    def flush(self) -> None:
        """Wait until what has been logged is in the run's file. A resumed run does not log it again."""
        run = self._experiment
        if run is not None and not run.disabled:
            _in_background(run.status, 1)  # the helper process answers in order
            time.sleep(3 * FLUSH_SECONDS)

    @rank_zero_only
    def finish(self, succeeded: bool) -> None:
        """End the run and wait for its upload, but not for ever."""
        import wandb

        run = self.experiment
        if run.disabled:
            return
        settings = run.settings
        best = self.folder / "checkpoints" / "best.ckpt"

        def upload() -> None:
            try:
                if succeeded and self.log_best and best.is_file():
                    run.log_artifact(str(best), name=f"model-{self.version}", type="model", aliases=["best"])
            finally:
                run.finish(exit_code=0 if succeeded else 1)

        # `finish_timeout` is fixed at the start, and covers neither the artifact nor a helper process that is stuck.
        seconds: float = HURRIED_SECONDS
        if succeeded:
            seconds += settings.finish_timeout
        ending = _in_background(upload, seconds)
        if ending.running() or ending.exception():
            _in_background(wandb.teardown, 1)  # or the client's exit hook would wait all over again
            notice(f"Warning: W&B has not got the whole run. To upload what it has stored: {self._how_to_upload}")
        elif settings.mode != "offline":
            Path(f"{settings.sync_file}.synced").touch()  # the client's mark, so `wandb sync` does not send it again


def _in_background(work: Callable[[], object], seconds: float) -> Future[object]:
    """Run `work` in a thread, and wait at most `seconds`, or less after a stop signal. It may still be running then."""
    future: Future[object] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)  # an executor's thread would delay the exit
    start = time.monotonic()
    thread.start()
    while thread.is_alive() and time.monotonic() - start < seconds:
        thread.join(0.1)
        if stop_signals.received:
            seconds = min(seconds, HURRIED_SECONDS)
    return future


def _first_line(error: Exception) -> str:
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0][:200].rstrip(".:")
