"""Compiles what a stretch of Dynamo's graph does to the shards.

Note [Segments]: Dynamo captures code on whole shapes. A segment is a stretch of its graph in which no value passes
between shards. It is run on fake sharded tensors, and what the rules do to their shards is recorded and compiled. Every
other node runs eagerly on the real tensors, which is always right. So at the first doubt a node is left out.

Where Dynamo has seen a size vary, such as a sequence's length, the fakes have a symbol, and one recording serves all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from lockstep.sharding import views
from lockstep.sharding.backward.reducer import BUCKET_BYTES
from lockstep.sharding.communication import collectives
from lockstep.sharding.compile.forms import Match, Symbols, form_of, plain_tensors, rebuilt, symbols_in
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, version

_CONSTANTS = (int, torch.SymInt, float, bool, torch.Size, type(None))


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


class Trial:
    """Runs nodes on fake tensors, up to the first that no segment can hold."""

    def __init__(self, mesh: Mesh, nodes: Sequence[fx.Node], real: dict[fx.Node, Any]) -> None:
        self.nodes: list[fx.Node] = []  # those that have run
        self.inputs: list[fx.Node] = []
        self.refused: fx.Node | None = None
        self.values: dict[fx.Node, Any] = {}
        self.symbols = Symbols(mesh)
        weights = 0
        with _sealed(mesh), self.symbols.mode:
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
                self.values[each] = self.symbols.fake(x, each.meta.get("example_value"))
            self.values[node] = result = call(node, self.values)
        except Exception:  # a collective, or a value that a fake lacks. The eager run raises the model's mistakes.
            return False
        results = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if any(x.requires_grad or (type(x) is Sharded and not x.partition.fewest) for x in results):
            return False
        return not any(map(version, plain_tensors([self.values[each] for each in (*self.inputs, *new)])))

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
    """A trial's nodes, compiled for the inputs that fit its `pattern`."""

    def __init__(self, mesh: Mesh, trial: Trial, outputs: list[fx.Node], backend: Callable) -> None:
        self.length = len(trial.nodes)
        self.inputs = trial.inputs
        self.outputs = outputs
        self._mesh = mesh
        self._replicates = trial.is_cut and mesh.peers is not None
        fakes = [trial.values[node] for node in self.inputs]
        forms = list(map(form_of, fakes))
        symbols = symbols_in(forms)

        def on_local_shards(*sizes_and_tensors: Any) -> list[Tensor]:
            values = dict(zip(self.inputs, rebuilt(mesh, forms, sizes_and_tensors[len(symbols) :]), strict=True))
            for node in trial.nodes:
                values[node] = call(node, values)
            return plain_tensors([values[node] for node in outputs])

        with _sealed(mesh), trial.symbols.mode:
            recording = make_fx(on_local_shards, pre_dispatch=True)(*symbols, *plain_tensors(fakes))
        recording.graph.eliminate_dead_code()
        recording.recompile()
        self.pattern = trial.symbols.pattern(forms, [form_of(trial.values[node]) for node in outputs])
        self._compiled = torch.compile(recording, backend=backend, dynamic=None if symbols else False)

    def __call__(self, given: list[Any], match: Match) -> list[Any]:
        mesh = self._mesh
        mesh.sync.begin_op(self.length, *[x.op_hash for x in given if type(x) is Sharded])
        tensors: list[Tensor] = []
        for x in given:
            if type(x) is Sharded:
                tensors += x.local_shards
            elif isinstance(x, Tensor):
                tensors.append(collectives.replicate(mesh, x)[0] if self._replicates else x)
        return rebuilt(mesh, match.outputs, self._compiled(*match.sizes, *tensors))


@contextmanager
def _sealed(mesh: Mesh) -> Iterator[None]:
    """Meanwhile a collective raises, and the run's own state is left alone."""
    batch = mesh.batch
    tensors = batch.tensors
    gathered = batch.gathered
    batch.tensors = []
    trains = torch.is_grad_enabled()
    try:
        # Outside inference mode, since inference tensors do not count writes.
        with (
            mesh.sync.sealed(),
            torch.inference_mode(False),
            torch.set_grad_enabled(trains),
            enable_python_dispatcher(),  # some C++ functions fix a size that is a symbol. Their Python twins do not.
        ):
            yield
    finally:
        batch.tensors = tensors
        batch.gathered = gathered
