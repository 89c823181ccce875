"""Compiles what a stretch of Dynamo's graph does to the shards.

Note [Segments]: Dynamo captures code on whole shapes. A segment is a stretch of its graph in which no value passes
between shards. It is run on fake sharded tensors, and what the rules do to their shards is recorded and compiled. Every
other node runs eagerly on the real tensors, which is always right. So at the first doubt a node is left out.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from lockstep.sharding import collectives, views
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.reducer import BUCKET_BYTES
from lockstep.sharding.tensor import Sharded, version, wrap

_CONSTANTS = (int, float, bool, torch.Size, type(None))


def call(node: fx.Node, values: Any) -> Any:
    """Run a node on the values of earlier ones."""
    args, kwargs = filled_in(node.args, values), filled_in(node.kwargs, values)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def filled_in(argument: Any, values: Any) -> Any:
    """As `fx.map_arg`, but with plain lists, which are what the rules look into."""
    if isinstance(argument, fx.Node):
        return values[argument]
    if isinstance(argument, list) or type(argument) is tuple:
        return (list if isinstance(argument, list) else tuple)([filled_in(each, values) for each in argument])
    if isinstance(argument, dict):
        return {key: filled_in(each, values) for key, each in argument.items()}
    return fx.map_arg(argument, values.__getitem__)


def layout_of(x: Any) -> Any:
    """All that a recording depends on."""
    if type(x) is Sharded:
        return x.shard_dim, x.partition, x.shape, x.strides, x.dtype, x.device
    return (x.shape, x.layout, x.dtype, x.device, x.is_sparse or x.stride()) if isinstance(x, Tensor) else (type(x), x)


class Trial:
    """Runs nodes on fake tensors, up to the first that no segment can hold."""

    def __init__(self, mesh: Mesh, nodes: Sequence[fx.Node], real: dict[fx.Node, Any]) -> None:
        self.nodes: list[fx.Node] = []  # those that have run
        self.inputs: list[fx.Node] = []
        self.refused: fx.Node | None = None
        self.values: dict[fx.Node, Any] = {}
        weights = 0
        with _sealed(mesh), FakeTensorMode(allow_non_fake_inputs=True):
            for node in nodes:
                new = [each for each in node.all_input_nodes if each not in self.values]
                if not self._runs(node, {each: real[each] for each in new}):
                    self.refused = node
                    break
                self.nodes.append(node)
                self.inputs += new
                # A segment's gradients all come at once. Short ones let their sums travel during the backward pass.
                weights += sum(real[each].nbytes for each in new if isinstance(real[each], torch.nn.Parameter))
                if mesh.peers and weights > BUCKET_BYTES:
                    break
        self.is_cut = any(type(x) is Sharded for x in self.values.values())

    def _runs(self, node: fx.Node, new: dict[fx.Node, Any]) -> bool:
        if not all(isinstance(x, (Tensor, *_CONSTANTS)) for x in new.values()):
            return False
        try:
            for each, x in new.items():
                fakes = [torch.empty_strided(p.shape, p.stride(), dtype=p.dtype, device=p.device) for p in _plain([x])]
                [self.values[each]] = _rebuilt([_place(x)], fakes)
            self.values[node] = result = call(node, self.values)
        except (
            Exception
        ):  # a collective, or a value that a fake lacks. A mistake in the model is raised by the eager run.
            return False
        results = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if any(x.requires_grad or (type(x) is Sharded and not x.partition.fewest) for x in results):
            return False
        return not any(map(version, _plain([self.values[each] for each in (*self.inputs, *new)])))

    def stuck(self, outputs: Sequence[fx.Node], trained: set[fx.Node]) -> set[fx.Node]:
        """The outputs that must be made eagerly: views, whose writes have to reach their source, and replicated tensors
        that get a gradient, which every rank would count."""
        others, found = [self.values[each] for each in self.inputs], set()
        for node in outputs:
            x = self.values[node]
            if type(x) is Sharded:
                is_stuck = x.source is not None or any(x is other for other in others)
            elif isinstance(x, Tensor):
                plain = [other for other in others if isinstance(other, Tensor) and type(other) is not Sharded]
                is_stuck = (self.is_cut and node in trained) or any(views.is_alias(x, other) for other in plain)
            else:
                is_stuck = not isinstance(x, _CONSTANTS)
            found |= {node} if is_stuck else set()
            others.append(x)
        return found


class Segment:
    """A trial's nodes, compiled for inputs of one layout."""

    def __init__(self, mesh: Mesh, trial: Trial, outputs: list[fx.Node], real: dict, backend: Callable) -> None:
        self.mesh, self.length, self.inputs, self.outputs = mesh, len(trial.nodes), trial.inputs, outputs
        self.replicates = trial.is_cut and mesh.peers is not None
        given = [real[node] for node in self.inputs]
        self.layouts = list(map(layout_of, given))
        self.places = [_place(trial.values[node]) for node in outputs]

        def on_local_shards(*plain: Tensor) -> list[Tensor]:
            values = dict(zip(self.inputs, _rebuilt(list(map(_place, given)), plain), strict=True))
            for node in trial.nodes:
                values[node] = call(node, values)
            return _plain([values[node] for node in outputs])

        with _sealed(mesh):
            record = make_fx(on_local_shards, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)
            recording = record(*[x.detach() for x in _plain(given)])
        recording.graph.eliminate_dead_code()
        recording.recompile()
        self.compiled = torch.compile(recording, backend=backend, dynamic=False)

    def __call__(self, given: list[Any]) -> list[Any]:
        mesh = self.mesh
        mesh.sync.begin_op(self.length, *[x.op_hash for x in given if type(x) is Sharded])
        if self.replicates:
            given = [
                collectives.replicate(mesh, x)[0] if isinstance(x, Tensor) and type(x) is not Sharded else x
                for x in given
            ]
        return _rebuilt(self.places, self.compiled(*_plain(given)))


def _plain(values: Sequence[Any]) -> list[Tensor]:
    return [each for x in values if isinstance(x, Tensor) for each in (x.local_shards if type(x) is Sharded else [x])]


def _place(x: Any) -> Any:
    """What `_rebuilt` needs, beside the plain tensors."""
    return (
        [x.shard_dim, x.partition, x.shape, x.strides] if type(x) is Sharded else Tensor if isinstance(x, Tensor) else x
    )


def _rebuilt(places: Sequence[Any], plain: Sequence[Tensor]) -> list[Any]:
    rest = iter(plain)
    return [
        wrap([next(rest) for _ in at[1].local_extents], *at) if type(at) is list else next(rest) if at is Tensor else at
        for at in places
    ]


@contextmanager
def _sealed(mesh: Mesh) -> Iterator[None]:
    """Meanwhile a collective raises, and the run's own state is left alone."""
    batch = mesh.batch
    tensors, costs = batch.tensors, batch.model.costs
    batch.tensors = []
    batch.model.costs = None
    trains = torch.is_grad_enabled()
    try:
        # Outside inference mode, since inference tensors do not count writes.
        with mesh.sync.sealed(), torch.inference_mode(False), torch.set_grad_enabled(trains):
            yield
    finally:
        batch.tensors = tensors
        batch.model.costs = costs
