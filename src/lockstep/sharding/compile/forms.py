"""All that a compiled segment knows of its inputs and outputs, with symbols for the sizes that vary."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext, SymbolicContext
from torch.utils._pytree import tree_flatten, tree_map_only

from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, wrap


class PlainForm(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None for a sparse tensor
    dtype: torch.dtype
    device: torch.device


class ShardedForm(NamedTuple):
    shard_dim: int
    runs: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    shards: tuple[PlainForm, ...]


class Constant(NamedTuple):
    value: Any
    kind: type  # since 1, 1.0 and True are equal


Form = PlainForm | ShardedForm | Constant


def form_of(x: Any) -> Form:
    if type(x) is Sharded:
        shards = tuple(map(_plain_form, x.local_shards))
        return ShardedForm(x.shard_dim, x.partition.runs, tuple(x.shape), x.strides, shards)
    if isinstance(x, Tensor):
        return _plain_form(x)
    if type(x) is torch.Size:
        return Constant(tuple(x), torch.Size)
    return Constant(x, int if type(x) is SymInt else type(x))


def _plain_form(x: Tensor) -> PlainForm:
    return PlainForm(tuple(x.shape), x.stride() if x.layout is torch.strided else None, x.dtype, x.device)


def plain_tensors(values: Sequence[object]) -> list[Tensor]:
    """The values' tensors, with its local shards in place of a sharded one."""
    return [each for x in values if isinstance(x, Tensor) for each in (x.local_shards if type(x) is Sharded else [x])]


def rebuilt(mesh: Mesh, forms: Sequence[Form], tensors: Sequence[Tensor]) -> list[Any]:
    """The values that have these forms and these `plain_tensors`."""
    rest = iter(tensors)
    values: list[Any] = []
    for form in forms:
        if isinstance(form, ShardedForm):
            shards = [next(rest) for _ in form.shards]
            values.append(wrap(shards, form.shard_dim, mesh.partition(form.runs), form.shape, form.strides))
        elif isinstance(form, PlainForm):
            values.append(next(rest))
        else:
            values.append(torch.Size(form.value) if form.kind is torch.Size else form.value)
    return values


class Symbols:
    """Makes fake values. torch notes whatever code finds out about their symbols, as conditions for other sizes."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._sizes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._count = 0
        self.mode = FakeTensorMode(shape_env=self._sizes, allow_non_fake_inputs=True, static_shapes=True)

    def fake(self, x: Any, example: Any) -> Any:
        """Call under `mode`. `example` is Dynamo's own fake, which has symbols where it has seen a size vary."""
        if not isinstance(x, Tensor):
            return self._symbol(x) if type(x) is int and type(example) is SymInt else x
        sizes = example.shape if isinstance(example, Tensor) and example.ndim == x.ndim else x.shape
        varies = [type(size) is SymInt for size in sizes]
        if not isinstance(x, Sharded):
            return self._fake_tensor(x, varies)

        varies[x.shard_dim] &= x.partition.length != self._mesh.batch.rows  # a segment is for one number of samples
        runs = tuple(map(self._symbol, x.partition.runs)) if varies[x.shard_dim] else x.partition.runs
        whole = self._fake_tensor(x, varies)
        shards = [self._fake_tensor(shard, varies) for shard in x.local_shards]
        return wrap(shards, x.shard_dim, self._mesh.partition(runs), whole.shape, x.strides and whole.stride())

    def _source(self) -> ConstantSource:
        self._count += 1
        return ConstantSource(f"value_{self._count}")

    def _symbol(self, size: int) -> Any:
        """Equal sizes get the same one."""
        if size < 2:
            return size
        source = self._source()
        symbol = self._sizes.create_symbol(size, source, DimDynamic.DUCK)
        return self._sizes.create_symintnode(symbol, hint=size, source=source)

    def _fake_tensor(self, x: Tensor, varies: list[bool]) -> Tensor:
        shape, steps = tuple(x.shape), x.stride()
        if any(varies):
            kinds: SymbolicContext = StatelessSymbolicContext(
                [DimDynamic.DUCK if each else DimDynamic.STATIC for each in varies]
            )
            like = torch.empty_strided(shape, steps, device="meta")
            make = self._sizes.create_symbolic_sizes_strides_storage_offset
            shape, steps, _ = make(like, self._source(), symbolic_context=kinds)  # type: ignore[assignment]
        return torch.empty_strided(shape, steps, dtype=x.dtype, device=x.device)

    def pattern(self, inputs: Sequence[Form], outputs: Sequence[Form]) -> "Pattern":
        """Call once all code has run on the fakes."""
        return Pattern(self._sizes, tuple(inputs), list(outputs))


def symbols_in(forms: Sequence[Form]) -> list[SymInt]:
    return [each for each in tree_flatten(forms)[0] if type(each) is SymInt]


class Match(NamedTuple):
    sizes: list[int]  # for `symbols_in` the inputs
    outputs: list[Form]


class Pattern:
    """The inputs for which a recording is right, and the outputs that it then has."""

    def __init__(self, sizes: ShapeEnv, inputs: tuple[Form, ...], outputs: list[Form]) -> None:
        self._sizes = sizes
        self._leaves, self._tree = tree_flatten(inputs)
        self._symbols = symbols_in(inputs)
        self._outputs = outputs
        self._conditions = sizes.produce_guards_expression(self._symbols, ignore_static=False)
        self._known: dict[tuple[Form, ...], Match | None] = {}

    def match(self, inputs: tuple[Form, ...]) -> Match | None:
        try:
            return self._known[inputs]
        except KeyError:
            return self._known.setdefault(inputs, self._new_match(inputs))

    def _new_match(self, inputs: tuple[Form, ...]) -> Match | None:
        leaves, tree = tree_flatten(inputs)
        if tree != self._tree:
            return None
        pairs = list(zip(self._leaves, leaves, strict=True))
        if any(type(own) is not SymInt and own != given for own, given in pairs):
            return None
        sizes = [given for own, given in pairs if type(own) is SymInt]
        if self._conditions and not self._sizes.evaluate_guards_expression(self._conditions, sizes):
            return None
        values = {symbol.node.expr: size for symbol, size in zip(self._symbols, sizes, strict=True)}
        values = {expr: size for expr, size in values.items() if expr.is_Symbol}
        return Match(sizes, tree_map_only(SymInt, lambda each: int(each.node.expr.subs(values)), self._outputs))
