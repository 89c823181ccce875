"""Weights & Biases: one run per training, continued on resume, and never a login prompt."""

import os
import shlex
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from lockstep.distributed import processes
from lockstep.files import write_atomically
from lockstep.lightning_api import pl, rank_zero_only
from lockstep.messages import UsageError, notice

UPLOAD_SECONDS = 300  # for the final upload, unless the client's `finish_timeout` is set
HURRIED_SECONDS = 5  # for that of a run that has failed or was told to stop
TABLE_SECONDS = 20
TABLE_ROWS = 100
FLUSH_SECONDS = 0.02  # how often the client's helper process writes its file. Its own 15 s would be lost at a kill.
# The client would store the command line and the terminal's output, where a secret may stand.
PRIVATE = {"quiet": True, "console": "off", "x_disable_meta": True, "disable_git": True}


class WeightsAndBiases(pl.loggers.WandbLogger):
    """`log_model=True` stores the best checkpoint as an artifact. Other arguments go to `wandb.init`."""

    def __init__(self, save_dir: str | Path, offline: bool = False, log_model: bool = False, **kwargs: Any) -> None:
        self.folder, self.log_best = Path(save_dir), log_model
        options: dict[str, Any] = {"id": self._run_id()}
        options |= {key: value for key, value in kwargs.items() if value is not None}
        self._offline_wanted, self._mode_wanted = offline, options.pop("mode", None)
        given = options.pop("settings", {})
        self._settings = dict(given) if isinstance(given, Mapping) else given.model_dump(exclude_unset=True)
        self._table_is_stuck: Callable[[], bool] = bool  # no table yet, so False
        super().__init__(save_dir=save_dir, **options)  # with resume="allow", which an offline run records too
        self._wandb_init.pop("anonymous")  # Lightning always passes it, and the client warns about it

    @rank_zero_only
    def _run_id(self) -> str:
        """It is kept in the run folder, so that a run killed before its first checkpoint continues too."""
        path = self.folder / "wandb" / "run_id"
        if not path.is_file():
            write_atomically(path, os.urandom(6).hex())
        return path.read_text()

    @property
    def experiment(self) -> Any:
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
        earlier, why, then = set(self.folder.glob("wandb/run-*")), "", ""
        try:
            # The client knows what `wandb login`, `wandb offline` and `wandb disabled` wrote, and the environment.
            mode = self._mode_wanted or wandb.setup(wandb.Settings(**self._settings)).settings.mode
            if mode == "disabled":
                return self._start_as(mode)
            if not (self._offline_wanted or mode in ("offline", "dryrun")):
                if wandb.login(prompt=False, verify=False):
                    return self._start_as(mode)
                why, then = ", since nobody is logged in", "wandb login, then "
        except Exception as error:
            why = f", since it could not start online ({_first_line(error)})"
            _in_background(wandb.teardown, HURRIED_SECONDS)  # its helper process would keep the id in use
            for failed in set(self.folder.glob("wandb/run-*")) - earlier:  # `wandb sync` would trip over it
                shutil.rmtree(failed, ignore_errors=True)
        try:
            self._start_as("offline")
        except (TypeError, ValueError, wandb.errors.UsageError) as error:
            raise UsageError(f"The settings of the W&B logger are not valid: {_first_line(error)}") from error
        except Exception as error:
            notice(f"Warning: W&B cannot start ({_first_line(error)}), so the run goes on without it.")
            return self._start_as("disabled")
        notice(f"W&B is offline{why}. To upload the run: {then}{self._how_to_upload}")

    def _start_as(self, mode: str) -> None:
        import wandb

        deadline = 0 if mode == "disabled" else (wandb.setup().settings.finish_timeout or UPLOAD_SECONDS)
        settings = PRIVATE | {"silent": mode == "offline", "finish_timeout": deadline, "finish_timeout_raises": True}
        settings["x_transaction_log_flush_interval"] = FLUSH_SECONDS
        self._wandb_init.update(mode=mode, settings=settings | self._settings)
        _ = super().experiment

    @rank_zero_only
    def log_samples(self, stage: str, picture: Image.Image, outputs: Any, classes: Sequence[str], step: int) -> None:
        import wandb

        logged: dict[str, Any] = {f"{stage}/pictures": wandb.Image(picture)}
        columns = (
            {key: rows for key, rows in outputs.items() if _has_rows(rows)} if isinstance(outputs, Mapping) else {}
        )
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=False)][:TABLE_ROWS]
        if rows and "image" in columns and isinstance(rows[0].get("prediction"), Mapping):
            logged[f"{stage}/detections"] = [_overlay(row, classes) for row in rows]
        self.log_metrics(logged, step)
        if rows and f"{stage}/detections" not in logged and not self._table_is_stuck():
            cells = [[at, *map(_cell, row.values())] for at, row in enumerate(rows)]
            table: dict[str, Any] = {f"{stage}/predictions": wandb.Table(columns=["index", *columns], data=cells)}
            # Unlike numbers and pictures, a table is an artifact, and the client waits for the server to take it.
            sending = _in_background(partial(super().log_metrics, table, step), TABLE_SECONDS)
            self._table_is_stuck = sending.running
            if sending.running():
                notice("Warning: W&B does not answer, so it gets no tables of predictions for now.", once=True)
            else:
                sending.result()

    def flush(self) -> None:
        """Wait until what has been logged is in the run's file. A resumed run does not log it again."""
        run = self._experiment
        if run is not None and not run.disabled:
            _in_background(run.status, 1)  # the helper process answers in order
            time.sleep(3 * FLUSH_SECONDS)

    @rank_zero_only
    def finish(self, succeeded: bool) -> None:
        import wandb

        run, best = self.experiment, self.folder / "checkpoints" / "best.ckpt"
        if run.disabled:
            return
        settings = run.settings

        def upload() -> None:
            try:
                if succeeded and self.log_best and best.is_file():
                    run.log_artifact(str(best), name=f"model-{self.version}", type="model", aliases=["best"])
            finally:
                run.finish(int(not succeeded))

        # `finish_timeout` is fixed at the start, and covers neither the artifact nor a helper process that is stuck.
        ending = _in_background(upload, HURRIED_SECONDS + (settings.finish_timeout if succeeded else 0))
        if ending.running() or ending.exception():
            _in_background(wandb.teardown, 1)  # or the client's exit hook would wait all over again
            notice(f"Warning: W&B has not got the whole run. To upload what it has stored: {self._how_to_upload}")
        elif settings.mode != "offline":
            Path(f"{settings.sync_file}.synced").touch()  # the client's mark, so `wandb sync` does not send it again


def _in_background(work: Callable[[], Any], seconds: float) -> Future:
    """Waits for `work` for at most `seconds`, and not long once a stop signal has come. It may still be running."""
    future: Future = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread, start = threading.Thread(target=run, daemon=True), time.monotonic()  # an executor's would delay the exit
    thread.start()
    while thread.is_alive() and time.monotonic() - start < seconds:
        thread.join(0.1)
        if processes.received:
            seconds = min(seconds, HURRIED_SECONDS)
    return future


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".:")


def _has_rows(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)


def _image(pixels: Tensor, **options: Any) -> Any:
    import wandb

    return wandb.Image(to_pil_image(pixels.float().clamp(0, 1)), **options)


def _cell(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value if isinstance(value, str | int | float) else str(value)
    return _image(value) if value.ndim == 3 and len(value) in (1, 3) else value.tolist()


def _overlay(row: dict[str, Any], classes: Sequence[str]) -> Any:
    layers = {}
    for name in row.keys() & {"prediction", "target"}:
        boxes = [
            {
                "position": dict(zip(("minX", "minY", "maxX", "maxY"), box, strict=True)),
                "domain": "pixel",
                "class_id": label,
            }
            for box, label in zip(row[name]["boxes"].tolist(), row[name]["labels"].tolist(), strict=True)
        ]
        for box, score in zip(boxes, row[name].get("scores", ()), strict=False):
            box["scores"] = {"score": float(score)}
        layers[name] = {"box_data": boxes, **({"class_labels": dict(enumerate(classes))} if classes else {})}
    return _image(row["image"], boxes=layers)
