"""Tells the user once if much of a step runs on the whole batch, or if most of its time is Python's."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from lockstep.messages import notice
from lockstep.sharding.lines import library_line, user_line
from lockstep.sharding.local_map import boundary
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, natively

COUNTED_BATCH = 3
LARGEST_SHARE = 0.1  # of a device's work
LEAST_WORK = 2**18  # elements. Less than that is not worth the user's time.
PRODUCTS_PER_ELEMENT = 32  # a device multiplies so many numbers in the time in which it reads one

TIMED_BATCHES = range(5, 25)
LEAST_CALLS = 200
PYTHON_SECONDS = 150e-6  # A call costs about half of this in Python, with its part of the backward pass.

_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "cdist"}

_FOR_GATHERED = (
    "If that code treats each sample alone, call it through lockstep.per_shard, with arguments that have a row or a "
    "list item for each sample."
)
_FOR_UNCUT = (
    "The batch has tensors without a row for each sample, as a batch of graphs has, and they cannot be cut. Have the "
    "collate function return the list of samples, and join them in a function that lockstep.per_shard calls."
)


class Origin(NamedTuple):
    """Where the whole batch's values first came together on one device."""

    line: str
    is_uncut: bool = False  # the loader joined the samples in them, and the line is the first to use them


class WorkCounter(TorchFunctionMode):
    """Counts a step's work, in elements read and written, and follows what is computed from whole tensors.

    It sees the forward pass. The backward pass repeats that on the same tensors, so the shares are the same.
    """

    def __init__(self, mesh: Mesh, data: object) -> None:
        super().__init__()
        self.split = 0.0  # work of one shard, and on weights
        self.whole: Counter[Origin] = Counter()
        self._mesh = mesh
        self._origins = WeakTensorKeyDictionary()

        rows = mesh.batch.rows
        tensors = list(_tensors_in(data, skip=lambda _: False))
        for x in tensors:
            if not _is_split(x) and x.shape.numel() > rows:
                self._origins[x] = Origin("")
        # per_shard can cut a list with an item for each sample, such as a detector's targets, but not these.
        uncut = [x for x in _tensors_in(data, skip=partial(boundary.is_rows, rows=rows)) if x in self._origins]
        for x in uncut:
            self._origins[x] = Origin("", is_uncut=True)
        # If so, what is gathered has come from those too.
        self._is_mostly_uncut = sum(x.nbytes for x in uncut) > sum(x.nbytes for x in tensors) / 2

    @property
    def has_whole_inputs(self) -> bool:
        return len(self._origins) > 0

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        batch = self._mesh.batch
        before = batch.gathered
        result = func(*args, **kwargs or {})
        with natively():  # a subclass, such as the result of `lockstep.summed`, must not notice the questions
            inputs = _tensors((args, kwargs))
            outputs = _tensors(args[:1] if result is None else result)
            if outputs or batch.gathered != before:
                self._count(getattr(func, "__name__", ""), inputs, outputs, batch.gathered - before)
        return result

    def _count(self, name: str, inputs: list[Tensor], outputs: list[Tensor], gathered: int) -> None:
        known = [self._origins[x] for x in inputs if x in self._origins]
        origin = known[0] if known else None
        if gathered and (origin is None or not origin.is_uncut):
            origin = Origin(_line(), self._is_mostly_uncut)
        elif origin is not None and not origin.line:
            origin = origin._replace(line=_line())
        work = _work(name, inputs, outputs)
        if self._mesh.batch.in_per_shard:
            self.split += work / len(self._mesh.local_ids)
        elif any(map(_is_split, outputs)) or (not gathered and any(map(_is_split, inputs))):
            self.split += work / self._mesh.shard_count
            if origin is not None:
                self.whole[origin] += gathered
        elif origin is None:
            self.split += work
        else:
            self.whole[origin] += work + gathered
            for x in [*outputs, *(x for x in inputs if type(x) is Sharded and x.replicated is not None)]:
                self._origins[x] = origin

    def report(self) -> None:
        whole = self.whole.total()
        total = whole + self.split
        if whole < max(LARGEST_SHARE * total, LEAST_WORK):
            return
        worst = [(origin, work) for origin, work in self.whole.most_common(3) if work > 0.01 * total]
        lines = "".join(f"\n  {work / total:4.0%}  {origin.line}" for origin, work in worst)
        advice = _FOR_UNCUT if self.whole.most_common(1)[0][0].is_uncut else _FOR_GATHERED
        notice(
            f"{whole / total:.0%} of a device's work in a step is on the whole batch, and grows with the number of "
            f"devices. It begins at:{lines}\nThe results are right. {advice}",
            once=True,
        )


def uncounted() -> AbstractContextManager:
    is_counting = isinstance(torch.overrides._get_current_function_mode(), WorkCounter)
    return torch.overrides._pop_mode_temporarily() if is_counting else nullcontext()


def _line() -> str:
    own = user_line()
    library = library_line()
    return f"{own}, in {library}" if library not in ("", own) else own


def _tensors(value: object) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor) and not x.is_nested and not nn.parameter.is_lazy(x)]


def _tensors_in(data: object, skip: Callable[[object], bool], depth: int = 4) -> Iterator[Tensor]:
    """A batch's tensors, with those that are attributes of its objects, as in a graph library's."""
    for leaf in tree_leaves(data, is_leaf=skip):
        if skip(leaf):
            continue
        if isinstance(leaf, Tensor):
            yield from _tensors(leaf)
        elif depth and hasattr(leaf, "__dict__") and not isinstance(leaf, type):
            yield from _tensors_in(dict(vars(leaf)), skip, depth - 1)


def _is_split(x: Tensor) -> bool:
    return type(x) is Sharded and x.replicated is None


def _shares_memory(x: Tensor) -> bool:
    return x.source is not None if isinstance(x, Sharded) else x._is_view()


def _work(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """A call's work on tensors of the whole shapes, roughly."""
    if not outputs or (_shares_memory(outputs[0]) and not name.endswith("_")):
        return 0
    written = sum(x.shape.numel() for x in outputs)
    read = sum(x.shape.numel() for x in inputs if not isinstance(x, nn.Parameter))
    weights = [x for x in inputs if isinstance(x, nn.Parameter) and x.ndim > 1]
    products = 0
    if name in _PRODUCTS and len(inputs) > 1 and inputs[-2].ndim:
        products = written * inputs[-2].shape[-1]
    elif name == "scaled_dot_product_attention":
        products = 2 * written * inputs[1].shape[-2]
    elif name != "embedding":
        products = sum(written * weight.shape[1:].numel() for weight in weights)
    return read + written + products // PRODUCTS_PER_ELEMENT


class Costs:
    """Watches the first batches of a run."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._batches = 0
        self._counter: WorkCounter | None = None
        self._started = 0.0
        self._calls = 0

    def begin_batch(self, data: object) -> None:
        self._batches += 1
        batch = self._mesh.batch
        if self._batches == TIMED_BATCHES.start:
            self._started = time.perf_counter()
        if self._batches == COUNTED_BATCH and not batch.model.is_compiled:  # Dynamo would trace the counter
            counter = WorkCounter(self._mesh, data)
            if counter.has_whole_inputs or batch.gathered:
                self._counter = counter

    @contextmanager
    def counting(self) -> Iterator[None]:
        """For the step."""
        with self._counter or nullcontext():
            yield

    def end_batch(self) -> None:
        if self._counter is not None:
            self._counter.report()
            self._counter = None
        if self._batches in TIMED_BATCHES:
            self._calls += self._mesh.sync.calls
        if self._batches == TIMED_BATCHES[-1] and self._is_mostly_python():
            notice(
                f"A step makes {self._calls // len(TIMED_BATCHES)} small calls on the batch, so its time is mostly "
                "Python's. compile=true would help, or torch.compile(model) in a script.",
                once=True,
            )

    def _is_mostly_python(self) -> bool:
        if self._mesh.batch.model.is_compiled or self._mesh.ordered or self._calls < LEAST_CALLS * len(TIMED_BATCHES):
            return False
        return time.perf_counter() - self._started < PYTHON_SECONDS * self._calls
