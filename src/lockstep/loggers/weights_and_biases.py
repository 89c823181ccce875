"""Weights & Biases: one run per training, continued on resume, and never a login prompt."""

import netrc
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from lockstep.files import write_atomically
from lockstep.lightning_api import pl, rank_zero_only
from lockstep.messages import notice

UPLOAD_SECONDS = 300
TABLE_ROWS = 100


class WeightsAndBiases(pl.loggers.WandbLogger):
    """`log_model=True` stores the best checkpoint as an artifact. Other arguments go to `wandb.init`."""

    def __init__(self, save_dir: str | Path, offline: bool = False, log_model: bool = False, **kwargs: Any) -> None:
        self.folder, self.log_best = Path(save_dir), log_model
        mode = "offline" if offline else os.environ.get("WANDB_MODE", "online")
        if mode == "online" and not _has_key():
            mode = "offline"
        if mode == "offline":
            notice(f"W&B is offline. To upload the run: wandb login, then wandb sync {self.folder}/wandb/offline-run-*")
        # The client would store the command line and the terminal's output, where a secret may stand.
        settings = {
            "silent": mode != "online",
            "quiet": True,
            "console": "off",
            "x_disable_meta": True,
            "disable_git": True,
        }
        options: dict[str, Any] = {
            "id": self._run_id(),
            "mode": mode,
            "settings": settings,
            "resume": "allow" if mode == "online" else None,
        }
        super().__init__(
            save_dir=save_dir, **options | {key: value for key, value in kwargs.items() if value is not None}
        )
        self._wandb_init.pop("anonymous")  # Lightning always passes it, and the client warns about it

    @rank_zero_only
    def _run_id(self) -> str:
        """It is kept in the run folder, so that a run killed before its first checkpoint continues too."""
        path = self.folder / "wandb" / "run_id"
        if not path.is_file():
            write_atomically(path, os.urandom(6).hex())
        return path.read_text()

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
        elif rows:
            cells = [[at, *map(_cell, row.values())] for at, row in enumerate(rows)]
            logged[f"{stage}/predictions"] = wandb.Table(columns=["index", *columns], data=cells)
        self.log_metrics(logged, step)

    @rank_zero_only
    def finish(self, succeeded: bool) -> None:
        best = self.folder / "checkpoints" / "best.ckpt"
        if succeeded and self.log_best and best.is_file():
            self.experiment.log_artifact(str(best), name=f"model-{self.version}", type="model", aliases=["best"])
        # The client retries for ever when the network is down.
        upload = threading.Thread(target=self.experiment.finish, args=(int(not succeeded),), daemon=True)
        upload.start()
        upload.join(UPLOAD_SECONDS if succeeded else 5)
        if upload.is_alive():
            notice(f"W&B has not finished uploading. To upload the rest: wandb sync {self.folder}/wandb/run-*")


def _has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    with suppress(OSError, netrc.NetrcParseError):
        host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    return False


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
