"""While shards run, `self.log` and the metrics' methods record their calls instead of acting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lockstep.batches.shards import running_as
from lockstep.engine.context import CutContext, current
from lockstep.merging import metrics
from lockstep.merging.logs import Log
from lockstep.merging.marks import ValueOf
from lockstep.merging.metrics import Call
from lockstep.merging.trees import leaves, map_leaves

METHODS = ("update", "forward", "compute", "reset")


class Override:
    """Takes the place of one object's method. Only a thread that is running a shard gets the handler."""

    def __init__(self, owner: Any, name: str, handler: Callable) -> None:
        self.owner, self.name, self.handler = owner, name, handler
        self.original, self.own = getattr(owner, name), vars(owner).get(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    @torch.compiler.disable
    def _call(self, args: tuple, kwargs: dict) -> Any:
        context = current()
        return self.original(*args, **kwargs) if context is None else self.handler(context, self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("original"), name)

    def __deepcopy__(self, memo: dict) -> Any:
        return MethodType(getattr(type(self.owner), self.name), memo.get(id(self.owner), self.owner))


@contextmanager
def installed(overrides: list[Override]) -> Iterator[None]:
    for override in overrides:
        vars(override.owner)[override.name] = override
    try:
        yield
    finally:
        for override in overrides:
            del vars(override.owner)[override.name]
            if override.own is not None:
                vars(override.owner)[override.name] = override.own


class Recorder:
    """The handlers for one batch. `make_log(metric's name, *arguments)` checks a call of `self.log`."""

    def __init__(
        self, named: dict[str, Metric], make_log: Callable[..., Log] | None, additive: dict[str, bool]
    ) -> None:
        self.named, self.make_log, self.additive = named, make_log, additive
        self._names = {id(metric): name for name, metric in named.items()}

    def overrides(self, module: Any, methods: tuple[str, ...] = METHODS) -> list[Override]:
        found = [Override(metric, method, self._metric) for metric in self.named.values() for method in methods]
        return [*found, Override(module, "log", self._log)] if self.make_log else found

    def _log(self, context: CutContext, _override: Override, name: str, value: Any, *args: Any, **options: Any) -> None:
        log = self.make_log(self._names.get(id(value)), name, value, *args, **options)  # type: ignore[misc]
        context.report.logs.append(log)
        context.logged.append(value)  # its mark is looked up after the step, when all declarations have been made

    def _metric(self, context: CutContext, override: Override, /, *args: Any, **kwargs: Any) -> Any:
        name, method = self._names[id(override.owner)], override.name
        calls, value = context.report.calls.setdefault(name, []), None
        call = Call(method, map_leaves(context.marked, (args, kwargs)))
        with running_as(None):
            if (
                self.additive.get(name)
                and sum(getattr(leaf, "nbytes", 0) for leaf in leaves((args, kwargs))) > metrics.LARGE
            ):
                call = Call(method, states=[metrics.state_from(self._scratch(context, name), (args, kwargs))])
            if method == "forward":
                value = _if_defined(self._scratch(context, name), "forward", args, kwargs)
            elif method == "compute":  # of the earlier batches and this shard
                so_far = metrics.clone(override.owner).to(context.replica.device)
                metrics.replay(so_far, name, [each for each in calls if each.method != "compute"], {})
                value = _if_defined(so_far, "compute", (), {})
        for key, scalar in value.items() if isinstance(value, dict) else [(None, value)]:
            if isinstance(scalar, Tensor) and scalar.numel() == 1:
                context.mark(scalar, ValueOf(None, name, len(calls), key))
        calls.append(call)
        return value

    def _scratch(self, context: CutContext, name: str) -> Metric:
        """A copy that gives a shard's own value."""
        copies, metric = context.replica.scratch_metrics, self.named[name]
        if name not in copies or copies[name][0] is not metric:
            copies[name] = metric, metrics.clone(metric).to(context.replica.device)
        copies[name][1].reset()
        return copies[name][1]


def _if_defined(metric: Metric, method: str, args: tuple, kwargs: dict) -> Any:
    try:
        return getattr(metric, method)(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # R² of a single sample, say. If the input is at fault, the whole batch raises this again.
        return torch.full((), torch.nan, device=metric.device)
