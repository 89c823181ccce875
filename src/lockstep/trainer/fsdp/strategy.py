"""`fsdp`: ddp with the weights, gradients and optimizer state in slices over the ranks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from lockstep.distributed import one_rank
from lockstep.distributed.fsdp import absent, tensors, wrapping
from lockstep.distributed.fsdp.model import AveragedWeights, ShardedModel
from lockstep.lightning_api import is_overridden, pl
from lockstep.messages import UsageError
from lockstep.trainer.checkpointing import partial_checkpoints
from lockstep.trainer.checkpointing.checkpoint_io import AtomicCheckpointIO
from lockstep.trainer.checkpointing.large_files import Pending
from lockstep.trainer.fsdp import dtensor_errors
from lockstep.trainer.fsdp.checkpoints import Gatherer, parameters_of, sliced_bytes, sliced_state
from lockstep.trainer.step.cut import CutRunner
from lockstep.trainer.strategies import DDPStrategy

LARGE_CHECKPOINT_BYTES = 2**26
_MIX_ENTRIES = (torch.optim.LBFGS, torch.optim.Adafactor, torch.optim.Muon)


class _ShardedRunner(CutRunner):
    """Gives steps and backward passes the whole weights."""

    def __init__(self, trainer: Any, *arguments: Any) -> None:
        super().__init__(trainer, *arguments)
        self._model: ShardedModel = trainer.strategy.sharded
        self.mesh.batch.model.weights = AveragedWeights(self._model, self.mesh)
        dtensor_errors.shorten(trainer, self.undo)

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

    def setup_environment(self) -> None:
        super().setup_environment()
        absent.renew(self.trainer.lightning_module, self.group)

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
        for average in self._averages():
            self._slice_average(average)

    def _slice_average(self, average: Any) -> None:
        """The callback's copy of the model is sliced as the model is, so it averages slice by slice."""
        self.group.share([*average.parameters(), *average.buffers()])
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
            if not all(isinstance(parameter, DTensor) for parameter in parameters_of(optimizer)):
                raise UsageError(
                    "fsdp replaces the module's parameters by slices, and the optimizer has others. "
                    "Make it inside configure_optimizers, from parameters that you take from the module there."
                )
        if self.sharded and not trainer.lightning_module.automatic_optimization:
            self.sharded.follow(self.optimizers)

    def on_exception(self, exception: BaseException) -> None:
        if self.sharded is not None:  # the other ranks may be anywhere, so the weights stay in slices
            self.sharded.close(gather=False)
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

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self.group.size == 1:
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        module = self.trainer.lightning_module
        # After the run the first rank has the whole weights, and nothing would stop the watchdog.
        state = self._full_state_of(checkpoint) if self.sharded or self.is_global_zero else {}
        progress = self.watchdog.progress if self.sharded else str
        gatherer = Gatherer({"checkpoint": checkpoint, "module": state}, self.group, self.root_device, progress)
        self.watchdog.take_time()
        with gatherer.serving():
            if self.is_global_zero:
                checkpoint = partial_checkpoints.with_record(module, checkpoint, state, gatherer.whole)
                self._write(checkpoint, gatherer, filepath, storage_options)

    def _write(self, checkpoint: dict[str, Any], gatherer: Gatherer, path: Any, storage_options: Any) -> None:
        """A small checkpoint is gathered at once, so that a thread can write it. Other plugins need that too."""
        plugin = self._own_plugin(path)
        if plugin and storage_options is None and sliced_bytes(checkpoint) > LARGE_CHECKPOINT_BYTES:
            pending = Pending()
            plugin.save_pending(gatherer.ordinary(checkpoint, pending), path, pending)
        else:
            ordinary = gatherer.ordinary(checkpoint, None)
            self.checkpoint_io.save_checkpoint(ordinary, path, storage_options=storage_options)

    def _own_plugin(self, path: Any) -> AtomicCheckpointIO | None:
        plugin = self.checkpoint_io
        return plugin if type(plugin) is AtomicCheckpointIO and "://" not in str(path) else None

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        plugin = self._own_plugin(checkpoint_path)
        if plugin is None or self.group.size == 1:
            return super().load_checkpoint(checkpoint_path, weights_only)
        return plugin.load_mapped(checkpoint_path, weights_only)

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        if self.sharded is None:
            return super().load_model_state_dict(checkpoint, strict)
        # In the middle of a run, as a tuner does. What the checkpoint leaves out is in the module already.
        module = self.sharded.module
        state = partial_checkpoints.given_state(checkpoint)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if name in state:
                state[name] = tensors.sliced_like(state[name], parameter, self.group)
        module.load_state_dict(state, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = checkpoint["optimizer_states"]
        if self.sharded is not None:
            pairs = zip(self.optimizers, states, strict=False)
            states = [sliced_state(optimizer, state, self.group) for optimizer, state in pairs]
        super().load_optimizer_state_dict({"optimizer_states": states})
