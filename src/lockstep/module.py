"""The base class of a model."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lockstep.messages import UsageError
from lockstep.trainer.checkpointing.partial_checkpoints import Pretrained

if TYPE_CHECKING:
    from PIL.Image import Image
    from pytorch_lightning.utilities.types import (
        STEP_OUTPUT,
        LRSchedulerConfigType,
        OptimizerConfig,
        OptimizerLRScheduler,
        OptimizerLRSchedulerConfig,
    )

    from lockstep.run.exporter import Exporter, FolderExporter

# How bad a mistake is, a function that draws it, and perhaps the sample's row in the batch.
Mistake: TypeAlias = "tuple[float, Callable[[], Image]] | tuple[float, Callable[[], Image], int]"

# A scheduler that takes one of these arguments spans the whole run.
LENGTH_ARGUMENTS = ("total_steps", "T_max", "num_training_steps")


class Module(Pretrained):
    """A LightningModule whose optimizer and scheduler come from the config.

    Write `training_step`, `evaluation_step` and `predict_step` as for one device, and load any starting weights
    in `load_pretrained`. All else that Lockstep looks for on a model is declared here, and is optional. A plain
    LightningModule may use the same names.
    """

    # These have no value here, since a class attribute would hide a buffer or a layer of the same name.

    # The kinds of samples that this very class accepts. A data module that `gives` another kind is refused.
    takes: ClassVar[str | tuple[str, ...]]
    # The names of the classes that it predicts, for the loggers and for `lockstep export`.
    classes: Sequence[str]
    # How raw samples become its inputs, in words. `lockstep export` writes it beside its file.
    preparation: str
    # For `lockstep export`: the sizes beside the batch's that may vary, such as {"text": {1: "length"}}.
    free_axes: ClassVar[Mapping[str, Mapping[int, str]]]
    # The arguments that say where its pretrained weights are. `lockstep export` takes new values for them.
    locations: ClassVar[tuple[str, ...]]

    def __init__(self) -> None:
        super().__init__()
        # train.py sets these from the config.
        self.make_optimizer: Callable[..., Optimizer] = partial(torch.optim.AdamW, lr=1e-3)
        self.make_optimizer_for: dict[str, Callable[..., Optimizer]] = {}  # the parts with settings of their own
        self.make_scheduler: Callable[..., LRScheduler] | None = None
        self.scheduler_interval: Literal["step", "epoch"] | None = None  # None goes by the scheduler's arguments
        self.plateau_monitor = "val/loss"

        self.optimized_parts: tuple[str, ...] = ()  # the names that `optimizers_for` was given

    # Steps

    def evaluation_step(self, batch: Any, stage: str) -> "STEP_OUTPUT":
        """Validate or test one batch. `stage` is "val" or "test", the prefix of the keys to log."""
        raise UsageError(f"{type(self).__name__} cannot be evaluated. Define evaluation_step(self, batch, stage).")

    def validation_step(self, batch: Any, batch_idx: int) -> "STEP_OUTPUT":
        return self.evaluation_step(batch, "val")

    def test_step(self, batch: Any, batch_idx: int) -> "STEP_OUTPUT":
        return self.evaluation_step(batch, "test")

    # For eval.py and `lockstep export`, which call each of these only if a subclass defines it

    def mistakes(self, batch: Any, outputs: Any) -> Iterable[Mistake]:
        """Return an entry for each sample that `evaluation_step` got wrong. eval.py draws the worst of them."""
        raise NotImplementedError

    def draw_predictions(self, batch: Any, predictions: Any) -> Mapping[str, "Image"]:
        """Return pictures of what `predict_step` gave, by file name, for a data module that `draws_predictions`."""
        raise NotImplementedError

    def exporter(self) -> "Exporter | FolderExporter":
        """Return what exports this model, if its `forward` takes or gives more than tensors."""
        raise NotImplementedError

    # For `logger=wandb`

    def wandb_media(self, outputs: Any) -> Mapping[str, object]:
        """Return W&B's media for the first rows that `evaluation_step` gave, by name. With none, it gets a table."""
        return {}

    # Optimizers and schedulers

    def configure_optimizers(self) -> "OptimizerLRScheduler":
        # Frozen parameters are included, so that they train once they are unfrozen.
        optimizer = self.make_optimizer(self.parameters())
        if self.make_scheduler is None:
            return optimizer
        return self._with_scheduler(optimizer, self.make_scheduler)

    def optimizers_for(
        self, **parts: nn.Module | Iterable[Tensor]
    ) -> "list[OptimizerConfig] | list[OptimizerLRSchedulerConfig]":
        """Return what `configure_optimizers` gives for manual optimisation: an optimizer for each part, in this order.

        Each has the config's `optimizer` settings, changed by `optimizer.parts.NAME`, and a scheduler of its own.
        """
        self.optimized_parts = tuple(parts)
        optimizers = []
        for name, part in parts.items():
            make = self.make_optimizer_for.get(name, self.make_optimizer)
            parameters = part.parameters() if isinstance(part, nn.Module) else part
            optimizers.append(make(parameters))
        if self.make_scheduler is None:
            alone: list[OptimizerConfig] = [{"optimizer": optimizer} for optimizer in optimizers]
            return alone
        return [self._with_scheduler(optimizer, self.make_scheduler) for optimizer in optimizers]

    def _with_scheduler(self, optimizer: Optimizer, make: Callable[..., LRScheduler]) -> "OptimizerLRSchedulerConfig":
        accepted = list(inspect.signature(make).parameters)
        given = getattr(make, "keywords", {})  # those from the config, since `make` is then a `partial`
        interval = self.scheduler_interval or _usual_interval(accepted)

        arguments: dict[str, float] = {}
        for name in LENGTH_ARGUMENTS:
            if name in accepted and given.get(name) is None:
                arguments[name] = self._run_length(interval)
        shared_rate = getattr(self.make_optimizer, "keywords", {}).get("lr")
        if self.make_optimizer_for and given.get("max_lr", 0) == shared_rate:
            arguments["max_lr"] = optimizer.defaults["lr"]  # `max_lr: ${optimizer.lr}` means each part's own rate

        if "optimizer" in accepted[1:]:  # as in Hugging Face's get_scheduler(name, optimizer)
            scheduler = make(optimizer=optimizer, **arguments)
        else:
            scheduler = make(optimizer, **arguments)

        config: LRSchedulerConfigType = {"scheduler": scheduler, "interval": interval}
        if isinstance(scheduler, ReduceLROnPlateau) and self.automatic_optimization:
            config["monitor"] = self.plateau_monitor
            config["frequency"] = 1
            if interval == "epoch":  # there is a new value only after a validation
                config["frequency"] = self.trainer.check_val_every_n_epoch or 1
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _run_length(self, interval: str) -> int:
        """Return how often the scheduler steps in the whole run."""
        if interval == "step":
            length = self.trainer.estimated_stepping_batches
            limit = "trainer.max_steps, or trainer.max_epochs unless the data is a stream"
        else:
            length = self.trainer.max_epochs or -1
            limit = "trainer.max_epochs"
        if not 0 < length < float("inf"):
            raise UsageError(
                "This scheduler spans the whole run, and the run has no fixed length. "
                f"Set {limit}, or choose scheduler=none."
            )
        return int(length)


def _usual_interval(arguments: list[str]) -> str:
    """Return "step" for a scheduler whose arguments count steps or span the run, and else "epoch"."""
    counts_steps = any(name in LENGTH_ARGUMENTS or "steps" in name.split("_") for name in arguments)
    return "step" if counts_steps else "epoch"
