"""torchmetrics under shards: a shard's calls are recorded, then replayed on the main module of every rank.

So each rank's metrics are complete after every step, and `compute()` needs no collective that one rank could miss.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import CatMetric, MeanMetric, Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from lockstep.batches.shards import ShardContext, Weighted
from lockstep.engine.replicas import Replica
from lockstep.merging.rules import Merger, RaggedError

METHODS = ("update", "forward", "compute", "reset")
LARGE_STATE = 2**16  # bytes; beyond this, the arguments are likely the smaller message
_COMBINE: dict[Any, Callable] = {dim_zero_sum: torch.add, dim_zero_max: torch.maximum, dim_zero_min: torch.minimum}

State = dict[str, Any]


class Call(NamedTuple):
    method: str
    arguments: tuple | None  # positional and keyword
    state: State | None  # what these arguments alone make of a fresh metric


class ValueOf(NamedTuple):
    """Marks what a call returned, so that logging it logs the whole batch's value."""

    metric: str
    call: int
    key: Any


def prepare(module: nn.Module, double: bool) -> None:
    for part in module.modules():
        if isinstance(part, Metric):
            part.distributed_available_fn = _never  # there is nothing left to sync
            if double:  # `Module.double()` leaves metrics out
                wider = partial(apply_to_collection, dtype=Tensor, function=_double)
                part._defaults = wider(part._defaults)
                load(part, wider(part.metric_state))
        elif isinstance(part, MetricCollection):
            # Members that share their state cannot be recorded one by one.
            part._enable_compute_groups = part._groups_checked = False
            for member in part.values(copy_state=False):
                load(member, member._copy_state_dict())


def _never() -> bool:
    return False


def _double(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def load(metric: Metric, state: State) -> None:
    vars(metric).update(state, _computed=None)


class Metrics:
    def __init__(self, main: Replica) -> None:
        self.main = main
        self._merger = Merger(main.device, pad=False)
        # Sending a state is far lighter than sending pictures, but right only if the states add up. Unless that is
        # ruled out here, a metric's first batch sends both, and the two results are compared.
        self._adds_up = {name: False for name, metric in main.metrics.items() if not _may_add_up(metric)}

    def equip(self, replica: Replica) -> None:
        for name, metric in self.main.metrics.items():
            metric._forward_cache = None  # may be part of a graph, which cannot be copied
            replica.stand_ins[name] = copy.deepcopy(metric).to(replica.device)

    @contextmanager
    def recording(self, replica: Replica, turn: ShardContext | None, calls: dict[str, list[Call]]) -> Iterator[None]:
        """Outside a step (`turn` is None), `compute` still reads the real metric."""
        methods = [method for method in METHODS if turn or method != "compute"]
        saved = [(vars(metric), vars(metric)["update"], vars(metric)["compute"]) for metric in replica.metrics.values()]
        for name, metric in replica.metrics.items():
            vars(metric).update({m: partial(self._record, replica, turn, calls, name, m) for m in methods})
        try:
            yield
        finally:
            for state, update, compute in saved:
                state.update(update=update, compute=compute)
                del state["forward"], state["reset"]

    def _record(
        self,
        replica: Replica,
        turn: ShardContext | None,
        calls: dict,
        name: str,
        method: str,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        stand_in, value, state = replica.stand_ins[name], None, None
        updates, adds_up = method in ("update", "forward"), self._adds_up.get(name)
        if method == "forward" or (updates and adds_up is not False):
            stand_in.reset()
        if method == "update" and adds_up is not False:
            stand_in.update(*args, **kwargs)
        elif method in ("forward", "compute"):
            value = _value_if_defined(stand_in, method, args, kwargs)
        if updates and adds_up is not False and stand_in.update_called:
            state = apply_to_collection(stand_in.metric_state, Tensor, partial(self._for_main, replica))
        arguments = detached((args, kwargs), turn) if updates and not (adds_up and state) else None
        own = calls.setdefault(name, [])
        own.append(Call(method, arguments, state))
        for key, scalar in value.items() if isinstance(value, dict) else [(None, value)]:
            if turn and isinstance(scalar, Tensor):
                turn.marks.append((scalar, ValueOf(name, len(own) - 1, key)))
        return value

    def _for_main(self, replica: Replica, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.main.device) if tensor.device == replica.device else tensor.detach()

    def replay(self, shards: Sequence[dict[str, list[Call]]], sizes: Sequence[int]) -> dict[tuple[str, int], Any]:
        """Returns what each call gives for the whole batch."""
        values = {}
        for name in dict.fromkeys(name for calls in shards for name in calls):
            made = [(calls[name], size) for calls, size in zip(shards, sizes, strict=True) if name in calls]
            if len({tuple(call.method for call in calls) for calls, _ in made}) == 1:
                for at, calls in enumerate(zip(*(calls for calls, _ in made), strict=True)):
                    values[name, at] = self._apply(name, calls, [size for _, size in made], at)
            else:  # such as one update per sample
                for calls, size in made:
                    for call in calls:
                        self._apply(name, [call], [size], None)
        return values

    def _apply(self, name: str, calls: Sequence[Call], sizes: Sequence[int], at: int | None) -> Any:
        metric, method = self.main.metrics[name], calls[0].method
        if method in ("compute", "reset"):
            return getattr(metric, method)()
        states = [call.state for call in calls if call.state]
        if self._adds_up.get(name) and len(states) == len(calls):
            _add(metric, states)
            if method == "forward":
                alone = self.main.stand_ins[name]
                alone.reset()
                _add(alone, states)
                metric._forward_cache = alone.compute()
            return metric._forward_cache
        probing = name not in self._adds_up and len(states) == len(calls) > 1
        before = metric._copy_state_dict() if probing else {}
        for args, kwargs in self._arguments(name, calls, sizes, at):
            getattr(metric, method)(*args, **kwargs)
        if probing:
            expected = _sum(metric, [before, *states])
            self._adds_up[name] = all(_close(metric, key, expected[key]) for key in expected)
            if self._adds_up[name]:
                load(metric, expected)  # so that rounding does not depend on which batch was the probe
        return metric._forward_cache

    def _arguments(self, name: str, calls: Sequence[Call], sizes: Sequence[int], at: int | None) -> list[tuple]:
        """One call on the whole batch where the arguments can be joined, and else one for each shard."""
        metric, parts = self.main.metrics[name], [call.arguments for call in calls if call.arguments]
        args, kwargs = parts[0]
        given = [*args, *kwargs.values()]
        # A scalar may be a mean, a sum or a setting. Only these two metrics say which.
        a_mean = isinstance(metric, MeanMetric | CatMetric) and len(given) == 1
        if len(parts) == len(calls) and (a_mean or not any(map(_is_scalar, given))):
            try:
                return [self._merger.merge(parts, sizes, (name, at))]
            except RaggedError:
                pass
        return [self._here(apply_to_collection(part, Weighted, lambda marked: marked.value)) for part in parts]

    def _here(self, value: Any) -> Any:
        return apply_to_collection(value, Tensor, lambda t: t if t.is_cpu else t.to(self.main.device))


def detached(value: Any, turn: ShardContext | None = None) -> Any:
    """A copy of the containers, without graphs, and with declared means marked for merging."""

    def detach(item: Any) -> Any:
        mark = turn.mark_of(item) if turn else None
        item = item.detach() if isinstance(item, Tensor) else item
        return mark._replace(value=item) if isinstance(mark, Weighted) else item

    return apply_to_collection(value, (Tensor, float), detach, allow_frozen=True)


def _value_if_defined(stand_in: Metric, method: str, args: tuple, kwargs: dict) -> Any:
    try:
        if method == "forward" or stand_in.update_called:
            return getattr(stand_in, method)(*args, **kwargs)
    except ValueError:  # R² of a single sample, say. If the input is at fault, the replay raises this again.
        stand_in.reset()
    return torch.full((), torch.nan, device=stand_in.device)


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0
    return isinstance(value, Weighted | int | float) and not isinstance(value, bool)


def _may_add_up(metric: Metric) -> bool:
    size = sum(state.nbytes for state in metric._defaults.values() if isinstance(state, Tensor))
    wraps_others = any(isinstance(part, Metric) for part in metric.modules() if part is not metric)
    return bool(metric._defaults) and size <= LARGE_STATE and not (metric.full_state_update or wraps_others)


def _sum(metric: Metric, states: Sequence[State]) -> State:
    total = dict(states[0])
    for key, value in total.items():
        if isinstance(value, list):
            total[key] = [item for state in states for item in state[key]]
        elif combine := _COMBINE.get(metric._reductions[key]):  # any other is a constant, or fails the probe
            for state in states[1:]:
                total[key] = combine(total[key], state[key].to(value.device))
    return total


def _add(metric: Metric, states: Sequence[State]) -> None:
    load(metric, _sum(metric, [metric.metric_state, *states]))
    metric._update_count += 1


def _close(metric: Metric, key: str, expected: Any) -> bool:
    actual = getattr(metric, key)
    if isinstance(actual, list) and metric._reductions[key] is dim_zero_cat and actual and expected:
        actual, expected = [dim_zero_cat(actual)], [dim_zero_cat(expected)]
    actual, expected = (value if isinstance(value, list) else [value] for value in (actual, expected))
    return len(actual) == len(expected) and all(
        isinstance(a, Tensor)
        and (a.shape, a.dtype) == (b.shape, b.dtype)
        and torch.allclose(a, b.to(a.device), rtol=1e-10 if a.dtype == torch.float64 else 1e-5, atol=0)
        for a, b in zip(actual, expected, strict=True)
    )
