"""Finds how much of a step's work is on the whole batch, and the lines at which that work begins."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from lockstep.messages import notice
from lockstep.sharding.calls import Args, Kwargs, TorchFunction
from lockstep.sharding.lines import library_line, user_line
from lockstep.sharding.local_map.arguments import is_rows
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, natively

LARGEST_SHARE = 0.1  # of a device's work that may be on the whole batch without a notice
LEAST_WORK = 2**18  # elements. Less than that is not worth the user's time.
LEAST_LISTED_SHARE = 0.01  # of a device's work, for a line to be listed in the notice
PRODUCTS_PER_ELEMENT = 32  # a device multiplies so many numbers in the time in which it reads one

_MATRIX_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "cdist"}

_ADVICE_FOR_GATHERED = (
    "If that code treats each sample alone, call it through lockstep.per_shard, with arguments that have a row or a "
    "list item for each sample."
)
_ADVICE_FOR_UNCUT = (
    "The batch has tensors without a row for each sample, as a batch of graphs has, and they cannot be cut. Have the "
    "collate function return the list of samples, and join them in a function that lockstep.per_shard calls."
)


class Origin(NamedTuple):
    """Where the whole batch's values first came together on one device."""

    line: str  # empty for a tensor of the batch that no line has used yet
    is_uncut: bool = False  # the loader joined the samples in a tensor that cannot be cut, and the line first uses it


class WorkCounter(TorchFunctionMode):
    """Counts a step's work, in elements read and written, and follows what is computed from whole tensors.

    It sees only the forward pass. The backward pass repeats that on the same tensors, so the shares are the same.
    """

    def __init__(self, mesh: Mesh, data: object) -> None:
        super().__init__()
        self.split = 0.0  # work that does not grow with the number of devices: on one shard, and on weights
        self.whole: Counter[Origin] = Counter()  # work on the whole batch, by where it began
        self._mesh = mesh
        self._origins = WeakTensorKeyDictionary()  # the `Origin` of each tensor that has the whole batch's values

        rows = mesh.batch.rows
        tensors = list(_batch_tensors(data, skip=lambda _: False))
        for x in tensors:
            if not _is_sharded(x) and x.shape.numel() > rows:
                self._origins[x] = Origin(line="")

        # per_shard can cut a list with an item for each sample, such as a detector's targets, but not the others.
        outside_lists = _batch_tensors(data, skip=partial(is_rows, rows=rows))
        uncut = [x for x in outside_lists if x in self._origins]
        for x in uncut:
            self._origins[x] = Origin(line="", is_uncut=True)
        # If most of the batch is uncut, whatever is gathered has come from those tensors too.
        self._is_mostly_uncut = sum(x.nbytes for x in uncut) > sum(x.nbytes for x in tensors) / 2

    @property
    def has_whole_inputs(self) -> bool:
        return len(self._origins) > 0

    def __torch_function__(
        self, func: TorchFunction, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        batch = self._mesh.batch
        gathered_before = batch.gathered
        result = func(*args, **(kwargs or {}))
        with natively():  # a subclass, such as the result of `lockstep.summed`, must not notice our questions
            inputs = _tensors((args, kwargs))
            outputs = _tensors(args[:1] if result is None else result)  # `x[i] = y` returns None, and writes to x
            gathered = batch.gathered - gathered_before
            if outputs or gathered:
                self._count(getattr(func, "__name__", ""), inputs, outputs, gathered)
        return result

    def _count(self, name: str, inputs: list[Tensor], outputs: list[Tensor], gathered: int) -> None:
        """Add up one call's work. `gathered` is the number of elements that it gathered."""
        origin = self._origin_of_call(inputs, gathered)
        work = _estimate_work(name, inputs, outputs)
        ran_on_shards = any(map(_is_sharded, outputs)) or (not gathered and any(map(_is_sharded, inputs)))
        if self._mesh.batch.in_per_shard:  # it is called for each local shard
            self.split += work / len(self._mesh.local_ids)
        elif ran_on_shards:
            self.split += work / self._mesh.shard_count
            if origin is not None:
                self.whole[origin] += gathered
        elif origin is None:  # on weights or constants
            self.split += work
        else:
            self.whole[origin] += work + gathered
            replicated_inputs = [x for x in inputs if type(x) is Sharded and x.replicated is not None]
            for x in outputs + replicated_inputs:
                self._origins[x] = origin

    def _origin_of_call(self, inputs: list[Tensor], gathered: int) -> Origin | None:
        """Where the whole values in a call come from. None if it has none."""
        inherited: Origin | None = next((self._origins[x] for x in inputs if x in self._origins), None)
        if gathered and (inherited is None or not inherited.is_uncut):
            return Origin(_current_line(), self._is_mostly_uncut)
        if inherited is not None and not inherited.line:
            return inherited._replace(line=_current_line())
        return inherited

    def report(self) -> None:
        """Give a notice if the work on the whole batch is worth one."""
        whole = self.whole.total()
        total = whole + self.split
        if whole < max(LARGEST_SHARE * total, LEAST_WORK):
            return
        worst = self.whole.most_common(3)
        lines = ""
        for origin, work in worst:
            if work > LEAST_LISTED_SHARE * total:
                lines += f"\n  {work / total:4.0%}  {origin.line}"
        worst_origin, _ = worst[0]
        advice = _ADVICE_FOR_UNCUT if worst_origin.is_uncut else _ADVICE_FOR_GATHERED
        notice(
            f"{whole / total:.0%} of a device's work in a step is on the whole batch, and grows with the number of "
            f"devices. It begins at:{lines}\nThe results are right. {advice}",
            once=True,
        )


def uncounted() -> AbstractContextManager[object]:
    """A context in which the `WorkCounter`, if one is active, is off torch's stack of modes."""
    if isinstance(torch.overrides._get_current_function_mode(), WorkCounter):
        return torch.overrides._pop_mode_temporarily()
    return nullcontext()


def _current_line() -> str:
    """The user's line, and that of the library which it has called, if any."""
    own = user_line()
    library = library_line()
    if library in ("", own):
        return own
    return f"{own}, in {library}"


def _tensors(value: object) -> list[Tensor]:
    """The tensors in a call's arguments or result that have a shape."""
    return [x for x in tree_leaves(value) if isinstance(x, Tensor) and not x.is_nested and not nn.parameter.is_lazy(x)]


def _batch_tensors(data: object, skip: Callable[[object], bool], depth: int = 4) -> Iterator[Tensor]:
    """A batch's tensors, with those that are attributes of its objects, as in a graph library's batch.

    skip: says which containers to leave out. depth: how many objects within objects to open.
    """
    for leaf in tree_leaves(data, is_leaf=skip):
        if skip(leaf):
            continue
        if isinstance(leaf, Tensor):
            yield from _tensors(leaf)
        elif depth and hasattr(leaf, "__dict__") and not isinstance(leaf, type):
            yield from _batch_tensors(dict(vars(leaf)), skip, depth - 1)


def _is_sharded(x: Tensor) -> bool:
    return type(x) is Sharded and x.replicated is None


def _is_view(x: Tensor) -> bool:
    if isinstance(x, Sharded):
        return x.source is not None
    return x._is_view()


def _estimate_work(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """The rough work of a call of the function `name` on tensors of the whole shapes, in elements."""
    if not outputs or (_is_view(outputs[0]) and not name.endswith("_")):
        return 0
    written = sum(x.shape.numel() for x in outputs)
    read = sum(x.shape.numel() for x in inputs if not isinstance(x, nn.Parameter))
    products = written * _products_per_output(name, inputs)
    return read + written + products // PRODUCTS_PER_ELEMENT


def _products_per_output(name: str, inputs: list[Tensor]) -> int:
    """How many multiplications go into each element of a call's result."""
    if name in _MATRIX_PRODUCTS and len(inputs) > 1 and inputs[-2].ndim:
        left_matrix = inputs[-2]
        return left_matrix.shape[-1]
    if name == "scaled_dot_product_attention":
        keys = inputs[1]
        return 2 * keys.shape[-2]
    if name == "embedding":  # it only looks its weight up
        return 0
    weights = [x for x in inputs if isinstance(x, nn.Parameter) and x.ndim > 1]
    return sum(weight.shape[1:].numel() for weight in weights)
