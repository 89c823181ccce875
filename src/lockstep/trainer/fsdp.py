"""`fsdp`: ddp with the weights, gradients and optimizer state in slices over the ranks."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from lockstep.distributed import one_rank
from lockstep.distributed.fsdp import tensors, wrapping
from lockstep.distributed.fsdp.model import AveragedWeights, ShardedModel
from lockstep.lightning_api import is_overridden, pl
from lockstep.messages import UsageError
from lockstep.trainer.cut import CutRunner
from lockstep.trainer.strategies import DDPStrategy

_COUNTERS = ("step", "mu_product", "eta", "mu")  # in an optimizer's state: plain tensors, whatever the parameter is
_MIX_ENTRIES = (torch.optim.LBFGS, torch.optim.Adafactor, torch.optim.Muon)
_AVERAGING = (pl.callbacks.StochasticWeightAveraging, pl.callbacks.WeightAveraging)


class _ShardedRunner(CutRunner):
    """Gives steps and backward passes the whole weights."""

    def __init__(self, trainer: Any, *arguments: Any) -> None:
        super().__init__(trainer, *arguments)
        self._model: ShardedModel = trainer.strategy.sharded
        self.mesh.batch.model.weights = AveragedWeights(self._model, self.mesh)

    def _call(self, step: Callable, *arguments: Any) -> Any:
        output = super()._call(self._model.run, partial(step, *arguments))
        is_checked = self.mesh.batch.operands is not None
        if is_checked or self.trainer.predicting:  # otherwise `_probe` finds them without waiting
            self._model.refuse_changes()
        return output

    def agree_on_stop_and_save(self, topic: str, save: bool = False) -> tuple[int, bool]:
        decision = super().agree_on_stop_and_save(topic, save)
        self._model.refuse_changes()  # by steps that had no backward pass
        return decision

    def _backward(self, backward: Callable[[], None]) -> None:
        with self._stepping():
            self._model.backward(backward)

    def _probe(self, loss: Tensor, grads: list[Tensor]) -> Tensor:
        values = super()._probe(loss, [grad.to_local() for grad in grads])  # type: ignore[attr-defined]
        changes = torch.where(self._model.changes.any(0, True), torch.nan, 0).to(values.dtype)
        return torch.cat([values[:1], self._sum_of_probes(torch.cat([values[1:], changes]))])

    def _report(self, *arguments: Any) -> None:
        self._model.refuse_changes()
        super()._report(*arguments)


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
        self._tensors_of_all_ranks()
        with one_rank.hidden():
            self.sharded = ShardedModel(module, layers, self.group, self.root_device)
        for callback in self.trainer.callbacks if self.trainer.state.fn == "fit" else ():
            if isinstance(callback, _AVERAGING):
                self._slice_average(callback._average_model)

    def _slice_average(self, average: Any) -> None:
        """The callback's copy of the model is sliced as the model is, so it averages slice by slice."""
        pairs = zip(average.parameters(), self.trainer.lightning_module.parameters(), strict=True)
        slices = {own: nn.Parameter(tensors.sliced_like(own.detach(), like, self.group), False) for own, like in pairs}
        for layer in average.modules():
            for name, own in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(layer, name, slices[own])
        average.to(self.root_device)
        if hasattr(average, "update_parameters"):  # which takes the slices and the plain buffers in one call
            average.update_parameters = implicit_replication()(average.update_parameters)

    def _unsupported(self) -> str | None:
        trainer, module = self.trainer, self.trainer.lightning_module
        if any(isinstance(parameter, DTensor) or parameter.is_meta for parameter in module.parameters()):
            return "a model without all its weights, as on the meta device or after a failed run. Build it on the CPU"
        if trainer.state.fn != "fit":
            return None
        if is_overridden("backward", module):
            return "a module that overrides backward, where no gradients would be. Use on_after_backward, or ddp"
        if torch.are_deterministic_algorithms_enabled() and self.pinned_shards:
            return (
                "equal bits across layouts, which deterministic=true with pinned shards asks for. Drop one, or use ddp"
            )
        if any(isinstance(callback, pl.callbacks.ModelPruning) for callback in trainer.callbacks):
            return "the callback ModelPruning, which needs the whole weights. Use ddp"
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
        if self.sharded and not trainer.lightning_module.automatic_optimization:
            self.sharded.follow(self.optimizers)

    def on_exception(self, exception: BaseException) -> None:
        if self.sharded is not None:  # the other ranks may be anywhere, so the weights stay in slices
            self.sharded.close(gather=False)
            hook = self.trainer.lightning_module._current_fx_name or ""
            if type(exception) is RuntimeError and hook.startswith("on_"):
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
