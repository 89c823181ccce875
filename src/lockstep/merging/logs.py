"""Logged values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.merging import rules
from lockstep.merging.joiner import UNKNOWN, Joiner, positions
from lockstep.merging.marks import Mark
from lockstep.merging.rules import MAX, MEAN, MIN, SUM, WEIGHTED, Parts, Rule

ACROSS: dict[str, Callable] = {"sum": sum, "min": min, "max": max}


class Key(NamedTuple):
    """What `self.log` was told about a value. Checkpoints store it."""

    hook: str
    name: str
    on_step: bool
    on_epoch: bool
    reduction: str
    prog_bar: bool
    logger: bool
    add_dataloader_idx: bool
    metric: str | None  # the attribute's name, if a metric object was logged


@dataclass(slots=True)
class Log:
    """One call of `self.log`."""

    key: Key
    value: Any
    batch_size: int | None


def snapshot(scalar: Tensor) -> Tensor:
    """A copy, since the step may go on to change it in place, and reading it would wait for a GPU."""
    return scalar.detach().reshape(()).to(torch.float64 if scalar.is_floating_point() else scalar.dtype, copy=True)


def join(joiner: Joiner, shards: Parts, whole: Any = UNKNOWN) -> Iterator[Log]:
    """The calls that one device would have made, from each shard's list of calls."""
    by_key = [_by_key(logs) for logs in shards.values]
    wanted = {} if whole is UNKNOWN else _by_key(whole)
    for key in dict.fromkeys(key for logs in (*by_key, wanted) for key in logs):
        path, parts = ("log", key), shards.of([tuple(logs.get(key, ())) for logs in by_key])
        calls = UNKNOWN if whole is UNKNOWN else wanted.get(key, [])
        if key.metric:
            yield Log(key, None, None)
        elif joiner.end_to_end(path, parts, calls):  # such as one call for each sample
            logs = [Log(key, joiner.alone(log.value), log.batch_size) for logs in parts.values for log in logs]
            if calls is not UNKNOWN:
                joiner.check(path, [log.value for log in logs], [log.value for log in calls])
            yield from logs
        else:
            yield from (_call(joiner, (*path, at), *each) for at, each in enumerate(positions(parts, calls)))


def _by_key(logs: Sequence[Log]) -> dict[Key, list[Log]]:
    found: dict[Key, list[Log]] = {}
    for log in logs:
        found.setdefault(log.key, []).append(log)
    return found


def _call(joiner: Joiner, path: tuple, logs: Parts, whole: Any) -> Log:
    logs = logs.only([at for at, log in enumerate(logs.values) if log is not None])
    key, sizes = logs.values[0].key, [log.batch_size for log in logs.values]
    value, size = (UNKNOWN, UNKNOWN) if whole is UNKNOWN or whole is None else (whole.value, whole.batch_size)
    weights = None if None in sizes else sizes
    # Without evidence, unequal sizes are the weights that the step asked for.
    default = Rule("weighted" if key.reduction == "mean" and weights and len({*sizes}) > 1 else key.reduction)
    parts = Parts([log.value for log in logs.values], logs.rows, None, weights)
    if whole is UNKNOWN and (rule := _settled(joiner, path, parts)):
        here = [each.to(joiner.device, torch.float64) for each in parts.values]
        value = rules.apply(rule, parts._replace(values=here))
    elif all(isinstance(each, Mark) for each in parts.values):
        value = joiner.join(path, parts, value, default)
    else:
        value = joiner.join(path, parts._replace(values=[*map(_read, parts.values)]), value, default)
    return Log(key, value, joiner.join((*path, "batch_size"), logs.of(sizes), size, SUM) if weights else None)


def _settled(joiner: Joiner, path: tuple, parts: Parts) -> Rule | None:
    """The one rule for these tensors, if there is nothing left to compare, so that they need not be read."""
    by_rows = parts.weights == parts.rows
    held = {MEAN if rule == WEIGHTED and by_rows else rule for rule in joiner.evidence.rules.get(path, ())}
    is_settled = len(held) == 1 and held <= {MEAN, SUM, MAX, MIN, *([WEIGHTED] if parts.weights else [])}
    return held.pop() if is_settled and all(isinstance(each, Tensor) for each in parts.values) else None


def _read(value: Any) -> Any:
    if isinstance(value, Mark):
        return replace(value, value=_read(value.value))
    return value.item() if isinstance(value, Tensor) else value
