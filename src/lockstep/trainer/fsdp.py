"""`fsdp`: ddp with the weights, gradients and optimizer state in slices over the ranks."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed.tensor import DTensor

from lockstep.distributed import gradients
from lockstep.distributed.fsdp import tensors, wrapping
from lockstep.distributed.fsdp.model import ShardedModel
from lockstep.engine.sharded import ShardedExecutor
from lockstep.lightning_api import is_overridden, pl
from lockstep.messages import UsageError
from lockstep.trainer.cut import CutRunner
from lockstep.trainer.strategies import DDPStrategy

_COUNTERS = ("step", "mu_product", "eta", "mu")  # in an optimizer's state: plain tensors, whatever the parameter is
_MIX_ENTRIES = (torch.optim.LBFGS, torch.optim.Adafactor, torch.optim.Muon)
_NEED_WHOLE_WEIGHTS = (pl.callbacks.StochasticWeightAveraging, pl.callbacks.WeightAveraging, pl.callbacks.ModelPruning)


class _ShardedRunner(CutRunner):
    """Has the engine run the strategy's sharded model."""

    def __init__(self, trainer: Any, *arguments: Any) -> None:
        self.engine_class: Any = partial(ShardedExecutor, trainer.strategy.sharded)
        super().__init__(trainer, *arguments)

    def can_latch(self) -> bool:
        return False  # `found_inf` is a plain tensor, which the optimizer would have to mix with DTensors

    def assign_gradients(self) -> None:
        gradients.assign([weight.sharded for weight in self._strategy.sharded.weights], self._result.gradients)
        self._result.gradients = []


class FSDPStrategy(DDPStrategy):
    """Takes the arguments of `DDPStrategy`. On one device it is that strategy.

    blocks: the classes, or their names, of the layers whose weights are whole only while they run. The default is the
        model's repeated layers. All other weights are whole during a step.
    """

    strategy_name = "lockstep_fsdp"
    sharded: ShardedModel | None = None  # while a Trainer runs

    def __init__(self, *args: Any, blocks: Sequence[type | str] | type | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.blocks = [blocks] if isinstance(blocks, type | str) else blocks

    @property
    def cut_runner_class(self) -> type:  # type: ignore[override]
        return CutRunner if self.sharded is None else _ShardedRunner

    def model_to_device(self) -> None:
        module = self.trainer.lightning_module
        layers = wrapping.choose(module, self.blocks)
        if self.group.size == 1 or not list(module.parameters()):
            return super().model_to_device()
        if what := self._unsupported():
            raise UsageError(f"fsdp does not support {what}.")
        self.sharded = ShardedModel(module, layers, self.group, self.root_device)

    def _unsupported(self) -> str | None:
        trainer, module = self.trainer, self.trainer.lightning_module
        if any(isinstance(parameter, DTensor) or parameter.is_meta for parameter in module.parameters()):
            return "a model without all its weights, as on the meta device or after a failed run. Build it on the CPU"
        if trainer.state.fn != "fit":
            return None
        if not module.automatic_optimization:
            return "manual optimisation. Use ddp"
        if is_overridden("backward", module):
            return "a module that overrides backward, where no gradients would be. Use on_after_backward, or ddp"
        if torch.are_deterministic_algorithms_enabled() and self.pinned_shards:
            return (
                "equal bits across layouts, which deterministic=true with pinned shards asks for. Drop one, or use ddp"
            )
        for callback in trainer.callbacks:
            if isinstance(callback, _NEED_WHOLE_WEIGHTS):
                return f"the callback {type(callback).__name__}, which needs the whole weights. Use ddp"
        return None

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers if self.sharded else ():
            if isinstance(optimizer, _MIX_ENTRIES):
                raise UsageError(
                    f"fsdp does not support {type(optimizer).__name__}, which needs whole weights. Use ddp."
                )
            if not all(isinstance(parameter, DTensor) for parameter in _parameters(optimizer)):
                raise UsageError(
                    "fsdp replaces the module's parameters by slices, and the optimizer has others. "
                    "Make it inside configure_optimizers, from parameters that you take from the module there."
                )

    def on_exception(self, exception: BaseException) -> None:
        if self.sharded is not None:  # the other ranks may be anywhere, so the weights stay in slices
            self.sharded.close(gather=False)
            if "DTensor" in str(exception) or "data is not allocated" in str(exception):
                exception.add_note(
                    "Under fsdp, code outside the steps sees parameters and gradients as DTensors. "
                    "On every rank, .full_tensor() gives the ordinary tensor, and .item() a number."
                )
        self.sharded, self._failed = None, self.sharded is not None
        super().on_exception(exception)

    def teardown(self) -> None:
        if vars(self).pop("_failed", False):  # Lightning would move the slices to the CPU, which can fail
            return self._undo.close()
        sharded, self.sharded = self.sharded, None
        if sharded is not None:
            sharded.close(gather=True, progress=self.watchdog.progress)
        super().teardown()

    # Checkpoints are the ordinary ones

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        def whole(tensor: DTensor) -> Tensor | None:
            if self.sharded is not None:  # a large model takes long. After the run, nothing would stop the watchdog.
                self.watchdog.progress("the gathering of a checkpoint")
            values = tensors.whole(tensor, self.group, self.root_device)
            return values.cpu() if self.is_global_zero else None

        super().save_checkpoint(_mapped(checkpoint, whole), *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        if self.sharded is not None:  # in the middle of a run, as a tuner does
            own, state = dict(self.sharded.module.named_parameters(remove_duplicate=False)), checkpoint["state_dict"]
            sliced = {name: tensors.sliced_like(state[name], own[name], self.group) for name in state if name in own}
            self.sharded.module.load_state_dict({**state, **sliced}, strict)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = checkpoint["optimizer_states"]
        if self.sharded is not None:
            states = [self._sliced_state(*pair) for pair in zip(self.optimizers, states, strict=False)]
        super().load_optimizer_state_dict({"optimizer_states": states})

    def _sliced_state(self, optimizer: torch.optim.Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
        numbers = [number for group in stored["param_groups"] for number in group["params"]]
        parameters = dict(zip(numbers, _parameters(optimizer), strict=False))
        state = {
            number: {
                name: value
                if name in _COUNTERS or number not in parameters
                else apply_to_collection(value, Tensor, tensors.sliced_like, parameters[number], self.group)
                for name, value in values.items()
            }
            for number, values in stored["state"].items()
        }
        return stored | {"state": state}


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _mapped(value: Any, function: Any) -> Any:
    """With the function applied to each DTensor. A state dict keeps its `_metadata`, which loading needs."""
    if isinstance(value, DTensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, function) for item in value)
    if isinstance(value, dict):
        value = copy.copy(value)
        value.update({key: _mapped(item, function) for key, item in value.items()})
    return value
