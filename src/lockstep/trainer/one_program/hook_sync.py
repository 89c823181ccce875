"""Brings the ranks together again after hooks, which may run on one rank alone. See Note [One program].

Such a hook may change the module, or ask the other ranks for a tensor's rows. Both need an exchange before the ranks
go on. Exchanges take time, so there is one only where some rank has code in the hook.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from lockstep.distributed.group import Group
from lockstep.lightning_api import pl
from lockstep.patches import patch
from lockstep.trainer import hooks
from lockstep.trainer.one_program.state_sync import StateSync

_Stage = pl.trainer.states.RunningStage
_STAGE_IN_HOOK_NAMES: dict[str | None, str] = {
    _Stage.SANITY_CHECKING: "validation",
    _Stage.VALIDATING: "validation",
    _Stage.TESTING: "test",
    _Stage.PREDICTING: "predict",
}
_TRAIN_START = "on_train_batch_start"


class HookSync:
    """For one run on several ranks. All ranks call each method together."""

    def __init__(self, trainer: pl.Trainer, group: Group, device: torch.device, uses: hooks.Uses) -> None:
        self.state = StateSync(trainer, group, device)
        self._trainer = trainer
        self._group = group
        self._uses = uses
        self._start_hook_patch = ExitStack()
        self._has_exchanged = False  # in this batch, for its start hooks or its backward pass
        self._has_stepped = False  # in this batch

    def before_epoch_hooks(self) -> None:
        self.state.watch(thorough=True)

    def after_epoch_hooks(self) -> None:
        if self.state.is_watching:
            self.state.mend(self._group.all_gather_object("the end of the hooks", self.state.report()))

    def begin_batch(self) -> None:
        self._start_hook_patch.close()  # Lightning calls no start hook for a batch that is None
        self._has_exchanged = False
        self._has_stepped = False

    def before_start_hooks(self) -> None:
        self._watch_batch_hooks("start")
        module = self._trainer.lightning_module
        if self._trainer.training and not hooks.is_lightnings(module, _TRAIN_START):
            together = _SkipTogether(module, partial(self._exchange_after_start, _TRAIN_START))
            patch(module, _TRAIN_START, together, self._start_hook_patch)

    def after_start_hooks(self, hook: str) -> None:
        if not self._has_exchanged and self._uses[hook].reads:
            self._exchange_after_start(hook, wants_to_skip=False)

    def before_step(self) -> None:
        """An optimizer may run the step several times, and `optimizer_step` runs before it."""
        if self._has_stepped or (self._trainer.training and self._uses["optimizer_step"].writes):
            self._group.paths.check_next()  # the user's code has run since the last exchange
        self._has_stepped = True

    def before_backward(self, is_in_step: bool) -> None:
        """`is_in_step`: the step has called it, under manual optimization, so no hook has run alone since."""
        follows_hooks = not is_in_step and self._has_hooks_before_backward()
        if follows_hooks or not self._has_exchanged:
            self._group.paths.check_next()
        self._has_exchanged = True

    def before_end_hooks(self) -> None:
        """The exchange that follows these is the one that closes the batch."""
        self._watch_batch_hooks("end")

    def close(self) -> None:
        self._start_hook_patch.close()

    def _watch_batch_hooks(self, when: str) -> None:
        stage = _STAGE_IN_HOOK_NAMES.get(self._trainer.state.stage, "train")
        if self._uses[f"on_{stage}_batch_{when}"].writes:
            self.state.watch(thorough=False)

    def _exchange_after_start(self, hook: str, wants_to_skip: bool) -> bool:
        """Give every rank rank 0's state, and return whether any wants to skip the rest of the epoch."""
        self._start_hook_patch.close()
        everyones = self._group.all_gather_object(hook, (wants_to_skip, self.state.report()))
        wishes, reports = zip(*everyones, strict=True)
        self.state.mend(reports)
        self._has_exchanged = True
        return any(wishes)

    def _has_hooks_before_backward(self) -> bool:
        uses = self._uses
        return (
            uses["on_before_zero_grad"].reads or uses["optimizer_zero_grad"].writes or uses["on_before_backward"].reads
        )


class _SkipTogether:
    """Takes the place of a module's `on_train_batch_start`. If that returns -1 on any rank, all end the epoch."""

    def __init__(self, module: pl.LightningModule, on_any_rank: Callable[[bool], bool]) -> None:
        self._hook: Callable[..., int | None] = module.on_train_batch_start
        self._on_any_rank = on_any_rank

    def __call__(self, *arguments: object) -> int | None:
        wants_to_skip = self._hook(*arguments) == -1
        if self._on_any_rank(wants_to_skip):
            return -1
        return None

    def __reduce__(self) -> str | tuple[object, ...]:
        """A callback may copy the module meanwhile. The copy gets the module's own hook."""
        return self._hook.__reduce__()
