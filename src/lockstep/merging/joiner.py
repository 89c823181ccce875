"""Joins the shards' values by the rules that have held so far. See Note [The rehearsal] in engine/rehearsal.py."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.merging import rules
from lockstep.merging.marks import BatchIndex, Mark, ValueOf, Weighted, bare, weighted_mean
from lockstep.merging.rules import BY_POSITION, END_TO_END, MAX, MIN, SAME, Parts, Rule
from lockstep.merging.trees import DEEPEST, MARGIN, fields, gap, map_leaves, with_fields

Path = tuple  # what kind of value it is, then the keys and positions that lead to it
UNKNOWN: Any = object()  # the whole batch's value, outside a rehearsal
ANY_KEY = ...  # for keys that come from the data, such as a class's number. They share their evidence.


class Misfit(NamedTuple):
    """A value that no rule explains."""

    path: Path
    whole: Any
    joined: Any


@dataclass
class Evidence:
    """What the rehearsals of one kind of step have shown."""

    rules: dict[Path, tuple[Rule, ...]] = field(default_factory=dict)  # that have held; the first is preferred
    suspects: set[Path] = field(default_factory=set)  # off once, by a little more than rounding
    in_turn: set[str] = field(default_factory=set)  # metrics that are updated shard by shard
    additive: dict[str, bool] = field(default_factory=dict)  # whether a metric's states add up
    as_rows: dict[Path, bool] = field(default_factory=dict)  # how lists without evidence were last joined

    def copy(self) -> "Evidence":
        return Evidence(dict(self.rules), set(self.suspects), set(self.in_turn), dict(self.additive))

    @property
    def is_weak(self) -> bool:
        """The whole batch's median or F1 score is easily one part's by chance, which looks like an extreme."""
        return bool(self.suspects) or any(held and {*held} <= {MAX, MIN} for held in self.rules.values())


@dataclass
class Joiner:
    """Joins one batch's values. Given the whole batch's value too, it first drops the rules that do not give it."""

    evidence: Evidence
    device: torch.device
    rounding: float
    noisy: set[Path] = field(default_factory=set)  # values that differ from run to run, so that only shapes count
    is_random: bool = False  # so a value that does not fit may be noise too
    doubts: list[Path] = field(default_factory=list)  # values without evidence, or whose rules disagree here
    misfits: list[Misfit] = field(default_factory=list)

    def join(self, path: Path, parts: Parts, whole: Any = UNKNOWN, default: Rule | None = None) -> Any:
        """A shard that has no such value gives None."""
        if any(value is None for value in parts.values):
            parts = parts.only([at for at, value in enumerate(parts.values) if value is not None])
        if not parts.values or whole is None:
            return self.check(path, self.alone(parts.values[0]) if parts.values else None, whole)
        first = parts.values[0]
        if (len(parts.values) == 1 and whole is UNKNOWN) or len(path) > DEEPEST:
            return self.alone(first)
        if any(isinstance(value, Mark | BatchIndex) for value in parts.values):
            return self._marked(path, parts, whole, default)
        if all(type(value) is type(first) for value in parts.values) and (
            whole is UNKNOWN or type(whole) is type(first)
        ):
            if fields(first) is not None:
                return self._by_name(path, parts, whole)
            if isinstance(first, list | tuple):
                return self._sequence(path, parts, whole)
            if isinstance(first, np.ndarray):
                return self._array(path, parts, whole, default)
        return self._leaf(path, parts, bare(whole), default)

    def alone(self, value: Any) -> Any:
        """One shard's value, on the main device."""
        return map_leaves(lambda leaf: leaf if isinstance(leaf, ValueOf) else self._here(bare(leaf)), value)

    def _here(self, value: Any) -> Any:
        """What the step moved to the CPU stays there."""
        return value.to(self.device) if isinstance(value, Tensor) and not value.is_cpu else value

    def check(self, path: Path, joined: Any, whole: Any, distance: float | None = None) -> Any:
        """Note a misfit unless the two agree."""
        if whole is UNKNOWN or self._is_noisy(path):
            return joined
        if not self._fits(path, gap(joined, whole, self.rounding) if distance is None else distance, whole):
            self._misfit(path, whole, joined)
        return joined

    def _is_noisy(self, path: Path) -> bool:
        return any(other[: len(path)] == path[: len(other)] for other in self.noisy)

    def _fits(self, path: Path, distance: float, whole: Any) -> bool:
        if distance <= 1 or distance > MARGIN:
            return distance <= 1
        if getattr(bare(whole), "ndim", 0) or isinstance(whole, list | tuple):
            return True  # the largest of many rounding errors
        first_time = path not in self.evidence.suspects
        self.evidence.suspects.add(path)
        return first_time

    def _misfit(self, path: Path, whole: Any, joined: Any) -> None:
        self.evidence.suspects.discard(path)
        self.misfits.append(Misfit(path, bare(whole), bare(joined)))

    def _marked(self, path: Path, parts: Parts, whole: Any, default: Rule | None) -> Any:
        marks, first = parts.values, parts.values[0]
        values = [self._here(bare(mark)) for mark in marks]
        if all(isinstance(mark, BatchIndex) and mark == first for mark in marks):
            return int(first)
        if all(isinstance(mark, Weighted) for mark in marks):
            return self.check(path, weighted_mean(values, [float(mark.weight) for mark in marks]), whole)
        calls = {(mark.metric, mark.call, mark.key) if isinstance(mark, ValueOf) else None for mark in marks}
        if len(calls) == 1 and None not in calls and first.metric not in self.evidence.in_turn:
            return ValueOf(weighted_mean(values, parts.rows), first.metric, first.call, first.key)
        return self._leaf(path, parts._replace(values=values), bare(whole), default)

    def _by_name(self, path: Path, parts: Parts, whole: Any) -> Any:
        if all(value is parts.values[0] for value in parts.values[1:]) and whole is UNKNOWN:
            return parts.values[0]
        named = [fields(value) or {} for value in parts.values]
        wanted = {} if whole is UNKNOWN else fields(whole) or {}
        joined, from_data = {}, any(each.keys() != named[0].keys() for each in named)
        for name in dict.fromkeys(name for each in (*named, wanted) for name in each):
            inner = (*path, ANY_KEY if from_data and not isinstance(name, str) else name)
            joined[name] = self.join(inner, parts.of([each.get(name) for each in named]), part_of(whole, wanted, name))
        return with_fields(parts.values[0], joined)

    def _sequence(self, path: Path, parts: Parts, whole: Any) -> Any:
        kind = type(parts.values[0])
        if self.end_to_end(path, parts, whole):
            return self.check(path, kind(self.alone([item for value in parts.values for item in value])), whole)
        return kind([self.join((*path, at), *each) for at, each in enumerate(positions(parts, whole))])

    def end_to_end(self, path: Path, parts: Parts, whole: Any = UNKNOWN) -> bool:
        """Whether these sequences are joined end to end, or else position by position. Their lengths tell."""
        key, lengths = (*path, len), [len(value) for value in parts.values]
        filled = [length for length in lengths if length]
        held = self.evidence.rules.get(key)
        if whole is not UNKNOWN and key not in self.noisy:
            fit = {
                END_TO_END: sum(lengths) == len(whole),
                BY_POSITION: {*filled} <= {len(whole)} and (filled or not whole),
            }
            held = self.evidence.rules[key] = tuple(rule for rule in (fit if held is None else held) if fit[rule])
            if not held:
                self._misfit(key, f"{len(whole)} items", f"{' and '.join(map(str, lengths))} items")
                return True
        if len(filled) < 2:
            return whole is UNKNOWN or filled != [len(whole)]  # in a rehearsal, look at the items
        uneven = len({*filled}) > 1
        if held is None or len(held) > 1 or (uneven and held == (BY_POSITION,)):
            self.doubts.append(key)
        if held is not None and len(held) == 1:
            return uneven or held == (END_TO_END,)
        # Without evidence, a list with an item for each sample is rows. Shards of one sample cannot show that.
        if uneven or max(parts.rows) > 1:
            self.evidence.as_rows[key] = uneven or (lengths == [*parts.rows] and isinstance(parts.values[0], list))
        return self.evidence.as_rows.get(
            key, path[:1] != ("state",) and filled[0] == 1 and isinstance(parts.values[0], list)
        )

    def _array(self, path: Path, parts: Parts, whole: Any, default: Rule | None) -> Any:
        numeric = all(value.dtype.kind in "biufc" for value in parts.values)

        def convert(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return value
            return torch.from_numpy(np.array(value)) if numeric else value.tolist()

        parts = Parts([*map(convert, parts.values)], parts.rows, convert(parts.start))
        joined = self.join(path, parts, convert(whole), default)
        return joined.numpy() if isinstance(joined, Tensor) else np.array(joined)

    def _leaf(self, path: Path, parts: Parts, whole: Any, default: Rule | None) -> Any:
        parts = parts._replace(values=[*map(self._here, parts.values)])
        if whole is not UNKNOWN:
            self._learn(path, parts, whole, default)
        held = self.evidence.rules.get(path)
        results = [result for rule in held or () if (result := rules.apply(rule, parts, self.rounding)) is not None]
        disagree = any(gap(other, results[0], self.rounding) > 1 for other in results[1:])
        if held is None or disagree or (held and not results):
            self.doubts.append(path)
        if results:
            return results[0]
        joined = self._by_default(parts, default)
        if joined is None:
            joined = self._as_well_as_possible(parts)
            if whole is UNKNOWN and held != ():
                self.misfits.append(Misfit(path, None, None))
        return joined

    def _by_default(self, parts: Parts, default: Rule | None) -> Any:
        for rule in (default, rules.default(parts)):
            if rule is not None and (joined := rules.apply(rule, parts, self.rounding)) is not None:
                return joined
        return None

    def _as_well_as_possible(self, parts: Parts) -> Any:
        padded = rules.apply(rules.default(parts)._replace(fill=0), parts, self.rounding)
        if padded is not None:
            return padded
        return parts.values[0] if isinstance(parts.values[0], str | bytes | bool) else list(parts.values)

    def _learn(self, path: Path, parts: Parts, whole: Any, default: Rule | None) -> None:
        held, preferred = self.evidence.rules.get(path), default or rules.default(parts)
        if held is None:
            held = tuple(
                sorted(
                    rules.candidates(parts, whole, path[:1] == ("state",)),
                    key=lambda rule: (rule != SAME, rule != preferred),
                )
            )
        results = {
            variant: result
            for rule in held
            for variant in rules.refinements(rule, parts, whole)
            if (result := rules.apply(variant, parts, self.rounding)) is not None
        }
        gaps = {rule: gap(result, whole, self.rounding) for rule, result in results.items()}
        closest, noisy = min(gaps.values(), default=math.inf), self._is_noisy(path)
        if not noisy and self._fits(path, closest, whole):
            held = tuple(rule for rule, distance in gaps.items() if distance <= max(1, 2 * closest))
        elif noisy or self.is_random:
            if not noisy:
                self._misfit(path, whole, None)
            shape = getattr(whole, "shape", ())
            held = tuple(
                rule for rule, result in results.items() if rule != SAME and getattr(result, "shape", ()) == shape
            )[:1]
        else:
            held = ()
            self._misfit(path, whole, self._by_default(parts, default))
        self.evidence.rules[path] = held


def part_of(whole: Any, parts: Any, name: Any) -> Any:
    return UNKNOWN if whole is UNKNOWN else parts.get(name)


def positions(parts: Parts, whole: Any) -> Sequence[tuple[Parts, Any]]:
    """The items of equally long sequences, position by position. An empty sequence has no say."""
    length = max(map(len, parts.values))
    wanted = {} if whole is UNKNOWN else dict(enumerate(whole))
    return [
        (parts.of([value[at] if value else None for value in parts.values]), part_of(whole, wanted, at))
        for at in range(length)
    ]
