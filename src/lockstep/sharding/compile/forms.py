"""Describes a compiled segment's inputs and outputs, and decides which other inputs the segment can serve.

A value's form is all that a segment knows of it: shape, strides, dtype and device, with symbols for sizes that vary.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext, SymbolicContext
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, wrap


class PlainForm(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None for a sparse tensor
    dtype: torch.dtype
    device: torch.device


class ShardedForm(NamedTuple):
    shard_dim: int
    runs: tuple[int, ...]  # of its partition
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None for a contiguous tensor
    shards: tuple[PlainForm, ...]


class Constant(NamedTuple):
    value: Any
    kind: type  # since 1, 1.0 and True are equal


Form = PlainForm | ShardedForm | Constant


def form_of(x: object) -> Form:
    if type(x) is Sharded:
        shards = tuple(map(_plain_form, x.local_shards))
        return ShardedForm(x.shard_dim, x.partition.runs, tuple(x.shape), x.strides, shards)
    if isinstance(x, Tensor):
        return _plain_form(x)
    if type(x) is torch.Size:
        return Constant(tuple(x), torch.Size)  # pytree finds the symbols in a tuple, but not in a Size
    if type(x) is SymInt:
        return Constant(x, int)
    return Constant(x, type(x))


def _plain_form(x: Tensor) -> PlainForm:
    strides = x.stride() if x.layout is torch.strided else None
    return PlainForm(tuple(x.shape), strides, x.dtype, x.device)


def plain_tensors(values: Sequence[object]) -> list[Tensor]:
    """Return the values' tensors, with its local shards in place of a sharded one."""
    tensors: list[Tensor] = []
    for x in values:
        if type(x) is Sharded:
            tensors += x.local_shards
        elif isinstance(x, Tensor):
            tensors.append(x)
    return tensors


def rebuild(mesh: Mesh, forms: Sequence[Form], tensors: Sequence[Tensor]) -> list[object]:
    """Return the values that have these forms and these `plain_tensors`."""
    remaining = iter(tensors)
    values: list[object] = []
    for form in forms:
        if isinstance(form, ShardedForm):
            shards = [next(remaining) for _ in form.shards]
            values.append(wrap(shards, form.shard_dim, mesh.partition(form.runs), form.shape, form.strides))
        elif isinstance(form, PlainForm):
            values.append(next(remaining))
        elif form.kind is torch.Size:
            values.append(torch.Size(form.value))
        else:
            values.append(form.value)
    return values


def symbols_in(forms: Sequence[Form]) -> list[SymInt]:
    return [leaf for leaf in tree_leaves(forms) if type(leaf) is SymInt]


class Symbols:
    """Makes fake values. torch notes whatever code finds out about their symbols, as guards for other sizes."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._shape_env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._source_count = 0
        self.mode = FakeTensorMode(shape_env=self._shape_env, allow_non_fake_inputs=True, static_shapes=True)

    def fake(self, x: object, example: object) -> object:
        """Return a fake of a real value. Call under `mode`.

        `example` is Dynamo's own fake, which has symbols where it has seen a size vary.
        """
        if type(x) is int and type(example) is SymInt:
            return self._symbol(x)
        if not isinstance(x, Tensor):
            return x
        sizes = x.shape
        if isinstance(example, Tensor) and example.ndim == x.ndim:
            sizes = example.shape
        varies = [type(size) is SymInt for size in sizes]
        if isinstance(x, Sharded):
            return self._fake_sharded(x, varies)
        return self._fake_tensor(x, varies)

    def pattern(self, inputs: Sequence[Form], outputs: Sequence[Form]) -> "Pattern":
        """Call once all code has run on the fakes."""
        return Pattern(self._shape_env, tuple(inputs), list(outputs))

    def _fake_sharded(self, x: Sharded, varies: list[bool]) -> Sharded:
        if x.partition.length == self._mesh.batch.rows:  # a segment is for one number of samples
            varies[x.shard_dim] = False
        runs = x.partition.runs
        if varies[x.shard_dim]:
            runs = tuple(self._symbol(run) for run in runs)
        whole = self._fake_tensor(x, varies)
        shards = [self._fake_tensor(shard, varies) for shard in x.local_shards]
        strides = whole.stride() if x.strides else None
        return wrap(shards, x.shard_dim, self._mesh.partition(runs), whole.shape, strides)

    def _fake_tensor(self, x: Tensor, varies: list[bool]) -> Tensor:
        """`varies` says which dimensions get a symbol."""
        shape: Sequence[int | SymInt] = tuple(x.shape)
        strides: Sequence[int | SymInt] = x.stride()
        if any(varies):
            dynamic_dims = [DimDynamic.DUCK if each else DimDynamic.STATIC for each in varies]
            context: SymbolicContext = StatelessSymbolicContext(dynamic_dims)
            like = torch.empty_strided(shape, strides, device="meta")
            shape, strides, _ = self._shape_env.create_symbolic_sizes_strides_storage_offset(
                like, self._new_source(), symbolic_context=context
            )
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)

    def _symbol(self, size: int) -> int:
        """Return a symbol for a size, which passes for an int. Equal sizes get the same one."""
        if size < 2:  # torch takes every symbol to be at least 2
            return size
        source = self._new_source()
        symbol = self._shape_env.create_symbol(size, source, DimDynamic.DUCK)
        return self._shape_env.create_symintnode(symbol, hint=size, source=source)  # type: ignore[return-value]

    def _new_source(self) -> ConstantSource:
        """torch wants a name for where each symbol comes from."""
        self._source_count += 1
        return ConstantSource(f"value_{self._source_count}")


class Match(NamedTuple):
    """What a pattern's symbols stand for in one call."""

    sizes: list[int]  # for `symbols_in` the inputs
    outputs: list[Form]  # without symbols


class Pattern:
    """The inputs for which a recording is right, and the outputs that it then has."""

    def __init__(self, shape_env: ShapeEnv, inputs: tuple[Form, ...], outputs: list[Form]) -> None:
        self._shape_env = shape_env
        self._leaves, self._structure = tree_flatten(inputs)
        self._symbols = symbols_in(inputs)
        self._outputs = outputs
        self._guards = shape_env.produce_guards_expression(self._symbols, ignore_static=False)
        self._known: dict[tuple[Form, ...], Match | None] = {}

    def match(self, inputs: tuple[Form, ...]) -> Match | None:
        """Return the match for these real inputs, or None if the recording is not right for them."""
        try:
            return self._known[inputs]
        except KeyError:
            match = self._new_match(inputs)
            self._known[inputs] = match
            return match

    def _new_match(self, inputs: tuple[Form, ...]) -> Match | None:
        leaves, structure = tree_flatten(inputs)
        if structure != self._structure:
            return None
        sizes = []
        for recorded, given in zip(self._leaves, leaves, strict=True):
            if type(recorded) is SymInt:
                sizes.append(given)
            elif recorded != given:
                return None
        if self._guards and not self._shape_env.evaluate_guards_expression(self._guards, sizes):
            return None

        size_of = {}
        for symbol, size in zip(self._symbols, sizes, strict=True):
            if symbol.node.expr.is_Symbol:  # and not a product of them, as a stride is
                size_of[symbol.node.expr] = size
        outputs = tree_map_only(SymInt, lambda symbol: int(symbol.node.expr.subs(size_of)), self._outputs)
        return Match(sizes, outputs)
