"""Logged values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lockstep.merging.joiner import UNKNOWN, Joiner, positions
from lockstep.merging.rules import SUM, Parts, Rule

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


def snapshot(scalar: Tensor) -> Tensor | float:
    """Its value now, since the step may go on to change it in place. On a GPU a copy, since reading it would wait."""
    return scalar.item() if scalar.is_cpu else scalar.detach().reshape(()).clone()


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
    value = joiner.join(path, Parts([log.value for log in logs.values], logs.rows, None, weights), value, default)
    return Log(key, value, joiner.join((*path, "batch_size"), logs.of(sizes), size, SUM) if weights else None)
