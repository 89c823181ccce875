"""Manual optimisation on a cut batch.

Every shard runs the whole `training_step`. A backward pass is the shard's own, weighted by its share, and ends in a
meeting that adds up the gradients. Stepping, zeroing, clipping and toggling are meetings at which the thing happens
once, on the main replica. After each, the other replicas get its weights and gradients, so that all of them see what
one device would.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lockstep.distributed import gradients
from lockstep.engine import losses, recording
from lockstep.engine.context import Arrival, CutContext, Meeting, call_site
from lockstep.engine.meetings import Meetings, Task
from lockstep.engine.recording import Override
from lockstep.engine.replicas import ReplicaCopy
from lockstep.engine.steps import Attempt
from lockstep.merging.marks import weighted_mean
from lockstep.merging.snapshots import Scope, Snapshot

_ON_MODULE = ("toggle_optimizer", "untoggle_optimizer", "clip_gradients")
_HARMLESS = ("toggle_optimizer", "untoggle_optimizer", "zero_grad")  # a rehearsal does these, and skips the rest
_RUN_CLOSURE, _CLOSURE_END = object(), "the end of an optimizer's closure"


class ManualOptimization:
    """`optimizers` are all objects through which a step can reach one, wrappers too."""

    def __init__(self, module: Any, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        own = list(vars(module).values())  # a step may keep one of its own
        self.module = module
        self.optimizers = list(
            {id(each): each for each in (*optimizers, *(o for o in own if isinstance(o, Optimizer)))}.values()
        )
        self.schedulers = list(
            {id(each): each for each in (*schedulers, *(s for s in own if isinstance(s, LRScheduler)))}.values()
        )
        self.handlers: dict[Callable, Callable] = dict.fromkeys(
            (Tensor.backward, torch.autograd.backward), self._backward
        )
        # Set by the executor or a rehearsal. It takes the shards' losses and gradients, and leaves the sum in `.grad`.
        self.add_gradients: Callable[[list[Arrival], list[gradients.Grads]], None]
        self.instead_of_step: Callable[[], None]  # set by a rehearsal
        self.changed_once: set[tuple] = set()  # attributes that hooks changed at a meeting, so not for each shard

    @contextmanager
    def during(self, meetings: Meetings, attempt: Attempt) -> Iterator[None]:
        self._meetings, self._is_rehearsal, self._step = meetings, attempt.is_rehearsal, attempt.step
        self._main = meetings.tasks[0].replica
        meetings.around_turn = self._keeping_settings
        once = [(self.module, name) for name in _ON_MODULE if hasattr(self.module, name)]
        once += [(scheduler, "step") for scheduler in self.schedulers]
        once += [(optimizer, name) for optimizer in self.optimizers for name in _actions(optimizer)]
        overrides = [Override(owner, name, self._once) for owner, name in once]
        overrides.append(Override(self.module, "manual_backward", self._backward))
        for task in meetings.tasks[1:]:
            vars(task.replica.module).update({each.name: each for each in overrides if each.owner is self.module})
        with recording.installed(overrides):
            self._mirror()
            yield

    @contextmanager
    def _keeping_settings(self, task: Task) -> Iterator[None]:
        """`group["lr"] *= 0.9` must happen once."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        before = [copy.copy(group) for group in groups]
        yield
        if task.replica is not self._main or self._is_rehearsal:
            for group, settings in zip(groups, before, strict=True):
                group.update(settings)

    def _backward(self, context: CutContext, called: Any, loss: Any, *args: Any, **kwargs: Any) -> None:
        """For `self.manual_backward(loss)` and for `loss.backward()`."""
        if context.in_backward:  # this is the call below
            return called(loss, *args, **kwargs)
        if called is torch.autograd.backward:
            loss, kwargs = (
                sum(loss[1:], loss[0]),
                {key: kwargs[key] for key in ("retain_graph", "create_graph", "inputs")},
            )
        if (slope := kwargs.pop("gradient", None) if not args else args[0]) is not None:
            loss, args = (loss * slope).sum(), (None, *args[1:])
        parameters, name = context.replica.parameters, f"a backward pass at {call_site()}"
        earlier = gradients.take(parameters)
        if kwargs.get("inputs") is not None:  # they may come from an optimizer, which holds the main replica's
            own = dict(zip(map(id, self._main.parameters), parameters, strict=True))
            inputs = [kwargs["inputs"]] if isinstance(kwargs["inputs"], Tensor) else kwargs["inputs"]
            kwargs["inputs"] = [own.get(id(each), each) for each in inputs]
        context.in_backward, run = True, partial(self._step.backward, context.replica.module)
        record = losses.backward(
            context, loss, lambda scaled: run(scaled, *args, **kwargs), not isinstance(called, Override)
        )
        context.in_backward = False
        record.checksum = gradients.checksum(parameters)
        grads = gradients.take(parameters)
        for parameter, grad in zip(parameters, earlier, strict=True):
            parameter.grad = grad
        context.meet(Meeting(name, (record, gradients.used([grads])), self._add, grads))

    def _add(self, arrivals: list[Arrival]) -> None:
        with self._noting_hooks():
            self.add_gradients(arrivals, [arrival.local for arrival in arrivals if arrival.local is not None])
        self._mirror()

    def _once(self, context: CutContext, override: Override, *args: Any, **kwargs: Any) -> Any:
        given = dict(enumerate(args)) | kwargs
        closures = [
            key for key, value in given.items() if key in (0, "closure") and callable(value) and "step" in override.name
        ]
        # A plateau scheduler gets each shard's loss, say.
        numbers = {key: float(value) for key, value in given.items() if _is_real_scalar(value)}
        act = partial(self._act, override, dict(given), closures)
        answer = context.meet(Meeting(f"{override.name} at {call_site()}", numbers, act))
        while answer is _RUN_CLOSURE:
            with torch.enable_grad():
                loss = given[closures[0]]()
            loss = loss.detach() if isinstance(loss, Tensor) else loss
            answer = context.meet(Meeting(_CLOSURE_END, (loss, context.report.losses[-1:]), _closure_loss))
        return answer

    def _act(self, override: Override, given: dict, closures: list, arrivals: list[Arrival]) -> Any:
        for key in arrivals[0].value:
            values = [arrival.value[key] for arrival in arrivals]
            given[key] = values[0] if len({*values}) == 1 else weighted_mean(values, [each.rows for each in arrivals])
        given |= dict.fromkeys(closures, self._closure)
        if self._is_rehearsal and override.name not in _HARMLESS:
            result = self._closure() if closures else None
            if hasattr(override.owner, "param_groups"):
                self.instead_of_step()
            return result
        if override.name == "clip_gradients" and all(each.grad is None for each in self._main.parameters):
            return None  # the backward pass was skipped, and torch cannot clip nothing
        args = [value for key, value in given.items() if isinstance(key, int)]
        with nullcontext() if closures else self._noting_hooks():
            result = override.original(*args, **{key: value for key, value in given.items() if isinstance(key, str)})
        self._mirror(override.owner if override.name != "zero_grad" else None)
        return result

    @contextmanager
    def _noting_hooks(self) -> Iterator[None]:
        snapshot = Snapshot(self.module, Scope(), tensors="leave")
        yield
        self.changed_once |= {path for _, path in snapshot.changes()}

    def _closure(self) -> Any:
        self._mirror(*self.optimizers)
        self._meetings.go_on(self._meetings.tasks, _RUN_CLOSURE)
        return self._meetings.hold(until=_CLOSURE_END)

    def _mirror(self, *stepped: Any) -> None:
        """Give the other replicas the main one's gradients and flags, and the weights of these optimizers."""
        moved = {
            id(each) for owner in stepped for group in getattr(owner, "param_groups", ()) for each in group["params"]
        }
        for task in self._meetings.tasks:
            if isinstance(task.replica, ReplicaCopy):
                for parameter, twin in zip(self._main.parameters, task.replica.parameters, strict=True):
                    twin.requires_grad = parameter.requires_grad
                    twin.grad = None if parameter.grad is None else parameter.grad.to(twin.device, copy=True)
                    if id(parameter) in moved:
                        twin.data.copy_(parameter)


def _actions(optimizer: Any) -> list[str]:
    """`step`, `zero_grad`, and the public methods that its class adds, such as the two steps of SAM."""
    added = [
        name
        for kind in type(optimizer).__mro__
        if issubclass(kind, Optimizer) and not kind.__module__.startswith(("torch.", "abc"))
        for name, member in vars(kind).items()
        if isinstance(member, FunctionType) and "step" in name and not name.startswith("_")
    ]
    return list({"step", "zero_grad", *added})


def _is_real_scalar(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point())


def _closure_loss(arrivals: list[Arrival]) -> Any:
    """The closure returns what it gave to its backward pass, whose record says what that is a mean over."""
    returned, records = zip(*(arrival.value for arrival in arrivals), strict=True)
    if returned[0] is None or not all(records):
        return returned[0]
    weights = [
        arrival.rows if last.count is None else float(last.count)
        for arrival, (last,) in zip(arrivals, records, strict=True)
    ]
    return torch.as_tensor(
        weighted_mean([float(last.value) for (last,) in records], weights), dtype=torch.as_tensor(returned[0]).dtype
    )
