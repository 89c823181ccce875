"""torchmetrics under shards: the shards' calls are joined, and made once on the real metrics of every rank.

So each rank's metrics are complete after every step, and `compute()` needs no collective that one rank could miss.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from lockstep.merging.joiner import UNKNOWN, Joiner, positions
from lockstep.merging.marks import ValueOf, bare
from lockstep.merging.rules import Parts
from lockstep.merging.trees import MARGIN, gap, map_leaves

LARGE = 2**16  # bytes. Larger arguments are sent as the state that they make, if that is smaller and adds up.
LARGE_STATE = 2**16  # bytes. Beyond this, the arguments are likely the smaller message.
_COMBINE: dict[Any, Callable] = {dim_zero_sum: torch.add, dim_zero_max: torch.maximum, dim_zero_min: torch.minimum}
# A probe cannot show that states always add up, so only these modules' metrics are probed. They are sums over samples,
# and are the ones that get pictures or a vocabulary's logits. Any other metric gets the whole batch's arguments.
_MAY_ADD_UP = {
    *(f"torchmetrics.classification.{name}" for name in ("accuracy", "confusion_matrix", "f_beta", "jaccard")),
    *(f"torchmetrics.{name}" for name in ("image.psnr", "image.ssim", "regression.mae", "regression.mse")),
    "torchmetrics.text.perplexity",
}

State = dict[str, Any]


class Call(NamedTuple):
    """Of `update`, `forward`, `compute` or `reset`."""

    method: str
    arguments: tuple = ((), {})  # positional and keyword
    states: Sequence[State] = ()  # instead of arguments: what they make of a fresh metric
    number: int | None = None  # among the step's calls of this metric, once it stands for the whole batch


def prepare(module: nn.Module, double: bool) -> None:
    for part in module.modules():
        if isinstance(part, Metric):
            part.distributed_available_fn = _never  # there is nothing left to sync
            if double:  # `Module.double()` leaves metrics out
                part._defaults = map_leaves(_double, part._defaults)
                load(part, map_leaves(_double, part.metric_state))
        elif isinstance(part, MetricCollection):
            # Members that share their state cannot be recorded one by one.
            part._enable_compute_groups = part._groups_checked = False
            for member in part.values(copy_state=False):
                load(member, member._copy_state_dict())


def _never() -> bool:
    return False


def _double(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def load(metric: Metric, state: State) -> None:
    vars(metric).update(state, _computed=None)


def clone(metric: Metric) -> Metric:
    # The last value may be part of a graph, which cannot be copied.
    caches = (part._forward_cache for part in metric.modules() if isinstance(part, Metric))
    return copy.deepcopy(metric, {id(cache): None for cache in caches if cache is not None})


def state_from(scratch: Metric, arguments: tuple) -> State:
    scratch.reset()
    scratch.update(*arguments[0], **arguments[1])
    return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, scratch.metric_state)


def join(joiner: Joiner, name: str, metric: Metric, shards: Parts, whole: Any = UNKNOWN) -> list[Call]:
    """One call on the whole batch where the arguments can be joined, and else the shards' calls in turn."""
    path, evidence, before = ("metric", name), joiner.evidence, len(joiner.misfits)
    in_turn = [call._replace(arguments=joiner.alone(call.arguments)) for calls in shards.values for call in calls]
    alike = len({tuple(call.method for call in calls) for calls in shards.values if calls}) == 1
    if name not in evidence.in_turn and alike:
        if sum(map(bool, shards.values)) == 1 and whole is UNKNOWN:
            return [call._replace(number=at) for at, call in enumerate(in_turn)]
        if not joiner.end_to_end(path, shards.of([*map(tuple, shards.values)]), whole):
            calls = [_joined(joiner, metric, (*path, at), *each) for at, each in enumerate(positions(shards, whole))]
            if len(joiner.misfits) == before:
                return calls
    del joiner.misfits[before:]
    if whole is not UNKNOWN:
        evidence.in_turn.add(name)
        joiner.check(path, _result(metric, in_turn), _result(metric, whole))
    elif name not in evidence.in_turn:
        joiner.doubts.append(path)
    return in_turn


def _joined(joiner: Joiner, metric: Metric, path: tuple, parts: Parts, whole: Any) -> Call:
    calls = [call for call in parts.values if call is not None]
    method, (_, name, number) = calls[0].method, path
    if any(call.states for call in calls):
        states = [
            call.states[0] if call.states else state_from(clone(metric), joiner.alone(call.arguments)) for call in calls
        ]
        return Call(method, states=joiner.alone(states), number=number)
    wanted = UNKNOWN if whole is UNKNOWN or whole is None else _named(whole.arguments)
    joined = joiner.join(path, parts.of([call and _named(call.arguments) for call in parts.values]), wanted)
    updates = method in ("update", "forward") and len(calls) == len(parts.rows) > 1
    if wanted is not UNKNOWN and updates and name not in joiner.evidence.additive:
        joiner.evidence.additive[name] = _adds_up(joiner, metric, path, [call.arguments for call in calls], parts.rows)
    return Call(method, _unnamed(joined), number=number)


def _named(arguments: tuple) -> dict:
    """As a dict, since a tuple's items could be taken for rows."""
    return {f"#{at}": value for at, value in enumerate(arguments[0])} | arguments[1]


def _unnamed(named: dict) -> tuple:
    args = tuple(value for name, value in named.items() if name.startswith("#"))
    return args, {name: value for name, value in named.items() if not name.startswith("#")}


def replay(metric: Metric, name: str, calls: Sequence[Call], results: dict) -> None:
    """Make the calls, and add what they return to `results`."""
    for call in calls:
        if call.states:
            value = _add(metric, call.states, call.method == "forward")
        else:
            args, kwargs = resolved(call.arguments, results)
            value = getattr(metric, call.method)(*args, **kwargs)
        if value is not None and call.number is not None:
            results[name, call.number] = value


def resolved(value: Any, results: dict) -> Any:
    """With the whole batch's value wherever the shards had what a metric's call returned."""

    def resolve(leaf: Any) -> Any:
        if not isinstance(leaf, ValueOf) or (whole := results.get((leaf.metric, leaf.call))) is None:
            return bare(leaf)
        whole = (whole if leaf.key is None else whole[leaf.key]).detach()
        return whole.to(leaf.value.device) if isinstance(leaf.value, Tensor) else whole.item()

    return map_leaves(resolve, value)


def _result(metric: Metric, calls: Sequence[Call]) -> Any:
    scratch = clone(metric)
    with warnings.catch_warnings(action="ignore"):
        scratch.reset()
        replay(
            scratch, "", [call._replace(method="update") for call in calls if call.method in ("update", "forward")], {}
        )
        try:
            return scratch.compute()
        except (ValueError, RuntimeError, IndexError):  # too few samples for this metric
            return scratch.metric_state


def _adds_up(joiner: Joiner, metric: Metric, path: tuple, arguments: list[tuple], rows: Sequence[int]) -> bool:
    """Whether the shards' states add up to the batch's, even if one shard's values have another range.

    Some metrics look at the range of their input, to tell logits from probabilities or to find a picture's peak.
    """
    size = sum(state.nbytes for state in metric._defaults.values() if isinstance(state, Tensor))
    if type(metric).__module__ not in _MAY_ADD_UP or size > LARGE_STATE:
        return False
    scratch = clone(metric)
    for changes in ([torch.clone], [lambda x: x.sigmoid() / 2, lambda x: x.sigmoid() * 9 - 3]):
        changed = [
            map_leaves(partial(_on_reals, changes[at % len(changes)]), each) for at, each in enumerate(arguments)
        ]
        whole = Joiner(joiner.evidence, joiner.device, joiner.rounding).join(path, Parts([*map(_named, changed)], rows))
        try:
            with warnings.catch_warnings(action="ignore"):
                wanted = state_from(scratch, _unnamed(whole))
                found = _sum(metric, [state_from(scratch, each) for each in changed])
                if gap(_flat(metric, found), _flat(metric, wanted), 1e-7) > MARGIN / 10:
                    return False
        except Exception:  # it refuses such input, so it does look at it
            return False
    return True


def _on_reals(function: Callable[[Tensor], Tensor], leaf: Any) -> Any:
    leaf = bare(leaf)
    return function(leaf) if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim else leaf


def _flat(metric: Metric, state: State) -> State:
    return {
        key: dim_zero_cat(value)
        if isinstance(value, list) and value and metric._reductions[key] is dim_zero_cat
        else value
        for key, value in state.items()
    }


def _sum(metric: Metric, states: Sequence[State]) -> State:
    total = dict(states[0])
    for key, value in total.items():
        if isinstance(value, list):
            total[key] = [item for state in states for item in state[key]]
        elif combine := _COMBINE.get(metric._reductions[key]):  # any other is a constant, or does not add up
            for state in states[1:]:
                total[key] = combine(total[key], state[key].to(value.device))
    return total


def _add(metric: Metric, states: Sequence[State], with_value: bool) -> Any:
    total = _sum(metric, [metric.metric_state, *states])
    metric._update_count += 1
    if with_value:
        load(metric, _sum(metric, states))
        metric._forward_cache = metric.compute()
    load(metric, total)
    return metric._forward_cache if with_value else None
