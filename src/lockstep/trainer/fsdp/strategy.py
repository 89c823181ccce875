"""`fsdp`: ddp with the weights, gradients and optimizer state in slices over the ranks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from lockstep.distributed import one_rank
from lockstep.distributed.fsdp import absent, tensors, wrapping
from lockstep.distributed.fsdp.model import ShardedModel
from lockstep.distributed.fsdp.wrapping import LayerKind
from lockstep.lightning_api import callbacks_of, is_overridden, pl
from lockstep.messages import UsageError
from lockstep.trainer.checkpointing import partial_checkpoints
from lockstep.trainer.checkpointing.checkpoint_io import AtomicCheckpointIO
from lockstep.trainer.checkpointing.large_files import Checkpoint, Pending
from lockstep.trainer.fsdp.checkpoints import Gatherer, parameters_of, sliced_bytes, sliced_state
from lockstep.trainer.fsdp.runner import FSDPRunner
from lockstep.trainer.step.cut import CutRunner
from lockstep.trainer.strategies import DDPStrategy

LARGE_CHECKPOINT_BYTES = 2**26  # a larger one is gathered and written tensor by tensor
_NEED_WHOLE_WEIGHTS = (torch.optim.LBFGS, torch.optim.Adafactor, torch.optim.Muon)  # they mix a weight's elements


class FSDPStrategy(DDPStrategy):
    """Takes the arguments of `DDPStrategy`. On one device it is that strategy.

    blocks: the classes, or their names, of the layers whose weights are whole only while they run. The default is the
        model's repeated layers. All other weights are whole during a step.
    """

    strategy_name = "lockstep_fsdp"
    sharded: ShardedModel | None = None  # while a Trainer runs on several ranks
    _failed_in_slices = False  # between `on_exception` and `teardown`

    def __init__(self, *args: Any, blocks: Sequence[LayerKind] | LayerKind | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.blocks = [blocks] if isinstance(blocks, type | str) else blocks

    @property
    def cut_runner_class(self) -> type[CutRunner]:  # type: ignore[override]
        return CutRunner if self.sharded is None else FSDPRunner

    # Starting and ending

    def setup_environment(self) -> None:
        super().setup_environment()
        absent.renew(self.trainer.lightning_module, self.group)

    def model_to_device(self) -> None:
        """Slice the model. Lightning calls this before it makes the optimizers, so they get the slices."""
        module = self.trainer.lightning_module
        layers = wrapping.choose(module, self.blocks)  # also on one device, so that a wrong name is refused there too
        if self.group.size == 1 or not list(module.parameters()):
            super().model_to_device()
            return
        unsupported = self._unsupported()
        if unsupported is not None:
            raise UsageError(f"fsdp does not support {unsupported}.")
        self._tensors_of_all_ranks()  # which checks that the ranks have the same layers
        with one_rank.true_default_group():  # FSDP2 must see the real process group
            self.sharded = ShardedModel(module, layers, self.group, self.root_device)
        for average in self._averages():
            self._slice_average(average)

    def _slice_average(self, average: nn.Module) -> None:
        """Slice a weight averaging callback's copy of the model as the model is, so that it averages slice by slice."""
        self.group.broadcast_tensors([*average.parameters(), *average.buffers()])
        slices = {}
        for averaged, trained in zip(average.parameters(), self.trainer.lightning_module.parameters(), strict=True):
            sliced = tensors.sliced_like(averaged.detach(), trained, self.group)
            slices[averaged] = nn.Parameter(sliced, requires_grad=False)
        for layer in average.modules():
            for name, averaged in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(layer, name, slices[averaged])
        average.to(self.root_device)
        update = getattr(average, "update_parameters", None)
        if update is not None:  # it passes the slices and the plain buffers to one call, which DTensor would refuse
            average.update_parameters = implicit_replication()(update)

    def _unsupported(self) -> str | None:
        """What this run has that fsdp cannot do, with advice. None if there is nothing."""
        trainer = self.trainer
        module = trainer.lightning_module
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
        if any(isinstance(callback, pl.callbacks.ModelPruning) for callback in callbacks_of(trainer)):
            return "the callback ModelPruning, which needs the whole weights. Use ddp"
        return None

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        if self.sharded is None:
            return
        for optimizer in self.optimizers:
            if isinstance(optimizer, _NEED_WHOLE_WEIGHTS):
                raise UsageError(
                    f"fsdp does not support {type(optimizer).__name__}, which needs whole weights. Use ddp."
                )
            if not all(isinstance(parameter, DTensor) for parameter in parameters_of(optimizer)):
                raise UsageError(
                    "fsdp replaces the module's parameters by slices, and the optimizer has others. "
                    "Make it inside configure_optimizers, from parameters that you take from the module there."
                )
        if not trainer.lightning_module.automatic_optimization:
            self.sharded.follow_optimizers(self.optimizers)

    def on_exception(self, exception: BaseException) -> None:
        self._failed_in_slices = self.sharded is not None
        if self.sharded is not None:
            self.sharded.close(gather=False)  # the other ranks may be anywhere, so the weights stay in slices
            self.sharded = None
        super().on_exception(exception)

    def teardown(self) -> None:
        if self._failed_in_slices:  # Lightning's teardown would move the slices to the CPU, which can fail
            self._failed_in_slices = False
            self._undo.close()
            return
        sharded = self.sharded
        self.sharded = None
        if sharded is not None:
            sharded.close(gather=True, progress=self.watchdog.progress)
        super().teardown()

    # Checkpoints hold whole, plain tensors, as under the other strategies

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: str | Path, storage_options: object = None) -> None:
        if self.group.size == 1:
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        # After the run there are no slices: the first rank has the whole weights, and the others may have none.
        state = {}
        if self.sharded is not None or self.is_global_zero:
            state = self._full_state_of(checkpoint)
        # Progress would then start the watchdog again, and nothing would stop it.
        progress = None if self.sharded is None else self.watchdog.progress
        gatherer = Gatherer({"checkpoint": checkpoint, "module": state}, self.group, self.root_device, progress)
        self.watchdog.take_time()
        with gatherer.serving():
            if self.is_global_zero:
                module = self.trainer.lightning_module
                checkpoint = partial_checkpoints.with_record(module, checkpoint, state, gatherer.whole)
                self._write(checkpoint, gatherer, filepath, storage_options)

    def _write(self, checkpoint: Checkpoint, gatherer: Gatherer, path: str | Path, storage_options: object) -> None:
        """A small checkpoint is gathered at once, so that a thread can write it. Other plugins need that too."""
        plugin = self._local_file_plugin(path)
        if plugin is not None and storage_options is None and sliced_bytes(checkpoint) > LARGE_CHECKPOINT_BYTES:
            pending = Pending()
            plugin.save_pending(gatherer.with_plain_tensors(checkpoint, pending), path, pending)
        else:
            gathered = gatherer.with_plain_tensors(checkpoint, None)
            self.checkpoint_io.save_checkpoint(gathered, path, storage_options=storage_options)

    def _local_file_plugin(self, path: str | Path) -> AtomicCheckpointIO | None:
        """Lockstep's own plugin, if that is in use and `path` is local. Only then can a file go tensor by tensor."""
        plugin = self.checkpoint_io
        if type(plugin) is AtomicCheckpointIO and "://" not in str(path):
            return plugin
        return None

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> Checkpoint:
        plugin = self._local_file_plugin(checkpoint_path)
        if plugin is None or self.group.size == 1:
            return super().load_checkpoint(checkpoint_path, weights_only)
        return plugin.load_mapped(checkpoint_path, weights_only)  # so that a rank reads only its slices

    def load_model_state_dict(self, checkpoint: Mapping[str, object], strict: bool = True) -> None:
        if self.sharded is None:  # as usual, since Lightning loads the weights before they are sliced
            super().load_model_state_dict(checkpoint, strict)
            return
        # In the middle of a run, as a tuner does. What the checkpoint leaves out is in the module already.
        module = self.sharded.module
        state = partial_checkpoints.given_state(dict(checkpoint))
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
