"""Checkpoints that leave weights out, such as the frozen model beneath an adapter.

Note [Partial checkpoints]
In Lightning a module sets `strict_loading = False`, and drops keys in `on_save_checkpoint` or `state_dict`. Loading
then leaves those weights as they happen to be. So a checkpoint also gets a record of what it lacks:

- The *base* is what `__init__` and `load_pretrained` give. A digest of each of its tensors is taken before training.
- A tensor that is left out and still the base's is stored as its digest. To load the checkpoint, `load_pretrained` is
  called unless the module has those values already. If it lacks them afterwards too, that is an error.
- A tensor that is left out although training has changed it, as BatchNorm's statistics in a frozen backbone, could not
  be had again. The record keeps it.

Only the first rank calls `load_pretrained` and takes digests. The strategy gives its weights to the others.
"""

import copy
import io
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypedDict

from torch import Tensor, nn

from lockstep.distributed.fsdp.absent import AbsentParameter
from lockstep.lightning_api import is_overridden, pl
from lockstep.messages import UsageError, notice
from lockstep.sharding.memory import has_plain_memory
from lockstep.trainer.checkpointing.large_files import Checkpoint
from lockstep.trainer.one_program.checksums import checksums

KEY = "lockstep_partial"  # of the record in a checkpoint
TRAINING_STATE = "current_model_state"  # where weight averaging puts the weights that are not averaged
_BASE = "_lockstep_base"  # the module's attribute

StateDict = dict[str, Any]  # tensors, and whatever a layer's `get_extra_state` gives
Digests = dict[str, int]  # by the tensors' names


class Record(TypedDict):
    """What a checkpoint knows about the tensors that its state dict lacks."""

    base: Digests
    omitted: list[str]  # the tensors that are left out, and are the base's
    changed: dict[str, Tensor]  # those that are left out, and are not


@dataclass(frozen=True)
class _Base:
    """The base's digests, on the module. Not a bare dict, which `ResumeState` would take for a running total."""

    digests: Digests


class Pretrained(pl.LightningModule):
    """The part of `lockstep.Module` that knows where its base comes from."""

    def load_pretrained(self) -> None:
        """Load starting weights. Called for a new run, and to load a checkpoint that leaves them out."""

    @pl.utilities.model_helpers._restricted_classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As Lightning's, which has no hook after the weights. So a checkpoint that may be partial is read again."""
        start = checkpoint_path.tell() if isinstance(checkpoint_path, io.IOBase) else None
        module = super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        if not _may_leave_out(module):
            return module
        if start is not None:
            checkpoint_path.seek(start)
        checkpoint = pl.core.saving.pl_load(checkpoint_path, "cpu", kwargs.get("weights_only"))
        load_base(module, checkpoint, checkpoint_path)
        record = record_in(checkpoint)
        if record["omitted"] or record["changed"] or _BASE in vars(module):
            module.on_load_checkpoint(checkpoint)
            load(module, checkpoint, checkpoint_path, strict=False)
        return module


def _may_leave_out(module: pl.LightningModule) -> bool:
    has_hook = is_overridden("on_save_checkpoint", module) or is_overridden("state_dict", module)
    return has_hook or not module.strict_loading


def full_state(module: nn.Module) -> StateDict:
    """Return the state dict, whatever the module's own `state_dict` leaves out."""
    return nn.Module.state_dict(module)


def record_in(checkpoint: Checkpoint) -> Record:
    """Return the checkpoint's record, or an empty one."""
    return checkpoint.get(KEY) or Record(base={}, omitted=[], changed={})


def note_base(module: pl.LightningModule) -> None:
    """Take the base's digests. Call before training, and before it loads a checkpoint. Only the first call counts."""
    if _BASE not in vars(module) and _may_leave_out(module):
        vars(module)[_BASE] = _Base(_digests(full_state(module).items()))


def prepare_to_train(module: pl.LightningModule, checkpoint: Checkpoint, path: object) -> None:
    """Call before loading a checkpoint to resume from. With a record, it knows its run's base."""
    if KEY in checkpoint:
        vars(module)[_BASE] = _Base(record_in(checkpoint)["base"])
    else:
        load_base(module, checkpoint, path)
        note_base(module)


def with_record(
    module: pl.LightningModule,
    checkpoint: Checkpoint,
    state: Mapping[str, object],
    whole: Callable[[Tensor], Tensor] = Tensor.detach,
) -> Checkpoint:
    """Return the checkpoint to save, with its record.

    state: what its state dict would be if nothing were left out.
    whole: gives a tensor's whole value, where a rank holds only a slice.
    """
    if _BASE not in vars(module):
        return checkpoint
    base: Digests = vars(module)[_BASE].digests

    def unchanged(tensors: Mapping[str, Tensor]) -> list[str]:
        now = _digests((name, whole(value)) for name, value in tensors.items() if name in base)
        return [name for name in now if now[name] == base[name]]

    saved = checkpoint.get("state_dict", {})
    left_out = {name: value for name, value in state.items() if name not in saved and isinstance(value, Tensor)}
    omitted = unchanged(left_out)
    changed = _without(left_out, omitted)
    if module.strict_loading:  # its own hooks put back what they have taken out
        changed = {}
    if changed:
        notice(
            f"The checkpoints keep {_some(changed)}, which {type(module).__name__} leaves out: "
            "these are no longer what `__init__` and `load_pretrained` give.",
            once=True,
        )
    checkpoint = checkpoint | {KEY: Record(base=base, omitted=omitted, changed=changed)}
    if TRAINING_STATE in checkpoint and not module.strict_loading:
        # Weight averaging has saved the full state a second time, so the base is left out of that too.
        trained = checkpoint[TRAINING_STATE]
        of_base = {name: trained[name] for name in omitted if name in trained}
        checkpoint[TRAINING_STATE] = _without(trained, unchanged(of_base))
    return checkpoint


def load_base(module: pl.LightningModule, checkpoint: Checkpoint, path: object) -> None:
    """Call `load_pretrained`, if the checkpoint needs it.

    The commands do this right after they have built the model, as for a new run, since it may draw random numbers.
    """
    if not (isinstance(module, Pretrained) and is_overridden("load_pretrained", module, Pretrained)):
        return
    if KEY in checkpoint:
        lacking = _unlike_base(module, record_in(checkpoint))
    elif module.strict_loading or _BASE in vars(module):
        lacking = []
    else:  # from stock Lightning, or from before checkpoints had the record
        lacking = [name for name in full_state(module) if name not in checkpoint["state_dict"]]
    if not lacking:
        return
    try:
        module.load_pretrained()
    except OSError as error:
        raise UsageError(
            f"{path} leaves out {_some(lacking)}, and load_pretrained cannot get them: {error}. "
            "Restore the pretrained weights that the run had."
        ) from error
    if KEY not in checkpoint:
        notice(f"{path} has no digest of the weights that it leaves out, so a change to them would go unnoticed.")
        note_base(module)


def check_base(module: pl.LightningModule, record: Record, path: object) -> None:
    """Refuse a module whose pretrained weights are not those that the checkpoint was trained with."""
    unlike = _unlike_base(module, record)
    if unlike:
        raise UsageError(
            f"{path} leaves out the pretrained weights, and those of {type(module).__name__} are not the ones that it "
            f"was trained with: {_some(unlike)}. Restore the weights that the run had, or name the file or folder "
            "that has them. The model reads them in `load_pretrained`."
        )


def load(
    module: pl.LightningModule, checkpoint: Checkpoint, path: object, strict: bool, is_first_rank: bool = True
) -> list[str]:
    """Give the module its weights, after its `on_load_checkpoint`. Returns the keys that do not fit."""
    record = record_in(checkpoint)
    state = given_state(checkpoint)
    if not is_first_rank:
        _load_present(module, state, strict)
        return []
    load_base(module, checkpoint, path)
    result = module.load_state_dict(state, strict=strict)
    check_base(module, record, path)
    if strict or result is None:
        return []
    misfits = list(result.unexpected_keys)
    if KEY in checkpoint:  # without a record, nothing says which keys may be missing
        for name in result.missing_keys:
            if name not in record["base"] and isinstance(full_state(module).get(name), Tensor):
                misfits.append(name)
    return misfits


def _load_present(module: nn.Module, state: StateDict, strict: bool) -> None:
    """Load the weights that this rank has memory for. See Note [One copy of the model]."""
    absent = [name for name, x in module.named_parameters(remove_duplicate=False) if isinstance(x, AbsentParameter)]
    for name in absent:
        state.pop(name, None)
    module.load_state_dict(state, strict=strict and not absent)


def given_state(checkpoint: Checkpoint) -> StateDict:
    """Return all the weights that a checkpoint holds. The dict keeps its `_metadata`, which loading needs."""
    state = copy.copy(checkpoint["state_dict"])
    state.update(record_in(checkpoint)["changed"])
    return state


def complete_for_averaging(module: pl.LightningModule, checkpoint: Checkpoint) -> None:
    """Fill in what the checkpoint leaves out, from the loaded module. Weight averaging loads its states strictly."""
    if TRAINING_STATE in checkpoint and not module.strict_loading:
        for key in ("state_dict", TRAINING_STATE):
            checkpoint[key] = full_state(module) | checkpoint[key]


def _unlike_base(module: pl.LightningModule, record: Record) -> list[str]:
    """Return those of the omitted tensors that the module lacks, or has with other values."""
    if not record["omitted"]:
        return []
    state = full_state(module)
    now = _digests((name, state.get(name)) for name in record["omitted"])
    return [name for name in record["omitted"] if now.get(name) != record["base"][name]]


def _digests(named: Iterable[tuple[str, object]]) -> Digests:
    """One tensor at a time, and in float32, so that a run's precision makes no difference."""
    digests = {}
    for name, value in named:
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and has_plain_memory(value):
            tensor = value.float() if value.is_floating_point() else value
            digests[name] = checksums([tensor])[0]
    return digests


def _without(state: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
    dropped = set(names)
    return {name: value for name, value in state.items() if name not in dropped}


def _some(names: Iterable[str]) -> str:
    """Name the first, and count the others."""
    first, *others = names
    if not others:
        return first
    return f"{first} and {len(others):,} more"
