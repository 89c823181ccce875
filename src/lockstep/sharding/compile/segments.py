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
from torch.fx.node import Argument
from torch.utils._pytree import tree_leaves

from lockstep.sharding import views
from lockstep.sharding.backward.reducer import BUCKET_BYTES
from lockstep.sharding.communication import collectives
from lockstep.sharding.compile.forms import Match, Symbols, form_of, plain_tensors, rebuild, symbols_in
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, version

Values = dict[fx.Node, object]  # of the nodes that have run
Backend = Callable[[fx.GraphModule, list[Tensor]], Callable[..., object]]  # as `torch.compile` takes it

_CONSTANTS = (int, torch.SymInt, float, bool, torch.Size, type(None))


def call_node(node: fx.Node, values: Values) -> object:
    """Run a function's or a method's node on the values of earlier ones."""
    args = filled_in(node.args, values)
    kwargs = filled_in(node.kwargs, values)
    if isinstance(node.target, str):
        method = getattr(args[0], node.target)
        return method(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def filled_in(argument: Argument, values: Values) -> Any:
    """Put values in place of the nodes. As `fx.map_arg`, but with plain lists, which are what the rules look into."""
    if isinstance(argument, fx.Node):
        return values[argument]
    if isinstance(argument, list):
        return [filled_in(each, values) for each in argument]
    if type(argument) is tuple:
        return tuple([filled_in(each, values) for each in argument])
    if isinstance(argument, dict):
        return {key: filled_in(each, values) for key, each in argument.items()}
    return fx.map_arg(argument, values.__getitem__)  # type: ignore[arg-type]


class Trial:
    """Runs nodes on fake tensors, up to the first that no segment can hold."""

    def __init__(self, mesh: Mesh, nodes: Sequence[fx.Node], real_values: Values) -> None:
        self.nodes: list[fx.Node] = []  # those that have run
        self.inputs: list[fx.Node] = []  # the earlier nodes whose values they need
        self.refused: fx.Node | None = None
        self.fakes: Values = {}  # of `nodes` and `inputs`
        self.symbols = Symbols(mesh)
        weight_bytes = 0
        with _sealed(mesh), self.symbols.mode:
            for node in nodes:
                new_inputs = {each: real_values[each] for each in node.all_input_nodes if each not in self.fakes}
                if not self._try_node(node, new_inputs):
                    self.refused = node
                    break
                self.nodes.append(node)
                self.inputs += new_inputs
                # A segment's gradients all come at once. Short ones let their sums travel during the backward pass.
                weight_bytes += sum(x.nbytes for x in new_inputs.values() if isinstance(x, torch.nn.Parameter))
                if mesh.peers and weight_bytes > BUCKET_BYTES:
                    break
        self.has_sharded = any(type(x) is Sharded for x in self.fakes.values())

    def _try_node(self, node: fx.Node, new_inputs: Values) -> bool:
        """Run a node on fakes, and return whether a segment can hold it."""
        if not all(isinstance(x, (Tensor, *_CONSTANTS)) for x in new_inputs.values()):
            return False
        try:
            for each, x in new_inputs.items():
                self.fakes[each] = self.symbols.fake(x, each.meta.get("example_value"))
            self.fakes[node] = call_node(node, self.fakes)
        except Exception:  # a collective, or a value that a fake lacks. The eager run raises the model's mistakes.
            return False

        for result in tree_leaves(self.fakes[node]):
            if isinstance(result, Tensor) and result.requires_grad:  # no fake input does, so it has made a leaf
                return False
            if type(result) is Sharded and not result.partition.min_extent:  # an empty shard
                return False
        inputs = plain_tensors([self.fakes[each] for each in (*self.inputs, *new_inputs)])
        has_written = any(version(x) for x in inputs)
        return not has_written

    def eager_outputs(self, outputs: Sequence[fx.Node], with_gradient: set[fx.Node]) -> set[fx.Node]:
        """Return the outputs that cannot come out of a segment, and so must be made eagerly."""
        earlier = [self.fakes[node] for node in self.inputs]
        found = set()
        for node in outputs:
            fake = self.fakes[node]
            if self._must_be_eager(fake, earlier, node in with_gradient):
                found.add(node)
            earlier.append(fake)
        return found

    def _must_be_eager(self, output: object, earlier: list[object], gets_gradient: bool) -> bool:
        """True for a view, whose writes have to reach its base. `earlier` are the inputs and the outputs so far."""
        if type(output) is Sharded:
            return output.source is not None or any(output is other for other in earlier)
        if not isinstance(output, Tensor):
            return not isinstance(output, _CONSTANTS)
        if self.has_sharded and gets_gradient:  # every rank would count the gradient of a replicated output
            return True
        plain = [other for other in earlier if isinstance(other, Tensor) and type(other) is not Sharded]
        return any(views.is_alias(output, other) for other in plain)


class Segment:
    """A trial's nodes, compiled for the inputs that fit its `pattern`."""

    def __init__(self, mesh: Mesh, trial: Trial, outputs: list[fx.Node], backend: Backend) -> None:
        self.length = len(trial.nodes)
        self.inputs = trial.inputs
        self.outputs = outputs
        self._mesh = mesh
        self._replicates = trial.has_sharded and mesh.peers is not None  # so that gradients are all-reduced
        fakes = [trial.fakes[node] for node in self.inputs]
        forms = [form_of(fake) for fake in fakes]
        symbols = symbols_in(forms)

        def on_local_shards(*sizes_and_tensors: Tensor) -> list[Tensor]:
            tensors = sizes_and_tensors[len(symbols) :]
            values = dict(zip(self.inputs, rebuild(mesh, forms, tensors), strict=True))
            for node in trial.nodes:
                values[node] = call_node(node, values)
            return plain_tensors([values[node] for node in outputs])

        with _sealed(mesh), trial.symbols.mode:
            recording = make_fx(on_local_shards, pre_dispatch=True)(*symbols, *plain_tensors(fakes))
        recording.graph.eliminate_dead_code()
        recording.recompile()
        self.pattern = trial.symbols.pattern(forms, [form_of(trial.fakes[node]) for node in outputs])
        self._compiled = torch.compile(recording, backend=backend, dynamic=None if symbols else False)

    def __call__(self, inputs: list[object], match: Match) -> list[object]:
        """Return the values of `outputs`, from those of `inputs`. `match` is what the pattern made of the latter."""
        mesh = self._mesh
        mesh.sync.begin_op(self.length, *[x.op_hash for x in inputs if type(x) is Sharded])
        tensors: list[Tensor] = []
        for x in inputs:
            if type(x) is Sharded:
                tensors += x.local_shards
            elif isinstance(x, Tensor) and self._replicates:
                tensors.append(collectives.replicate(mesh, x)[0])
            elif isinstance(x, Tensor):
                tensors.append(x)
        return rebuild(mesh, match.outputs, self._compiled(*match.sizes, *tensors))


@contextmanager
def _sealed(mesh: Mesh) -> Iterator[None]:
    """For work on fakes. Meanwhile a collective raises, and the run's own state is left alone."""
    batch = mesh.batch
    tensors = batch.tensors
    gathered = batch.gathered
    batch.tensors = []
    is_grad_enabled = torch.is_grad_enabled()
    try:
        with (
            mesh.sync.sealed(),
            torch.inference_mode(False),  # inference tensors do not count writes
            torch.set_grad_enabled(is_grad_enabled),  # which the line above has switched on
            enable_python_dispatcher(),  # some C++ functions fix a size that is a symbol. Their Python twins do not.
        ):
            yield
    finally:
        batch.tensors = tensors
        batch.gathered = gathered
