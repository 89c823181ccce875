"""Runs a graph that Dynamo has captured: its segments compiled, and the nodes between them eagerly.

See Note [Segments].
"""

from collections.abc import Iterable
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import fx
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from lockstep.sharding import batch_state, splitting, transforms, views
from lockstep.sharding.compile.forms import Match, form_of
from lockstep.sharding.compile.segments import Backend, Segment, Trial, Values, call_node, filled_in
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, in_custom_function

MOST_RECORDINGS = 8  # of one segment. Inputs that fit none of them run eagerly.

# Where plain functions of tensors live. Others switch a mode, or hide a backward pass of their own.
_PLAIN_MODULES = {
    "_operator",
    "builtins",
    "math",
    "torch",
    "torch.functional",
    "torch.nn.functional",
    "torch._C._nn",
    "torch._C._special",
    "torch._C._linalg",
    "torch._C._fft",
    splitting.__name__,
}


class _Modes(NamedTuple):
    """What a recording depends on, besides its inputs."""

    rows: int
    is_grad_enabled: bool
    autocast_dtype: torch.dtype | None

    @classmethod
    def current(cls, mesh: Mesh) -> "_Modes":
        autocast_dtype = None
        if torch.is_autocast_enabled(mesh.device.type):
            autocast_dtype = torch.get_autocast_dtype(mesh.device.type)
        return cls(mesh.batch.rows, torch.is_grad_enabled(), autocast_dtype)


class _Recording(NamedTuple):
    modes: _Modes
    segment: Segment


class SegmentedGraph:
    """Runs a captured graph by segments, each of which is compiled when it is first reached."""

    def __init__(self, module: fx.GraphModule, backend: Backend) -> None:
        self._module = module
        self._backend = backend
        self._nodes: list[fx.Node] = list(module.graph.nodes)
        self._last_use: dict[fx.Node, int] = {}  # the index of the last node that needs a node's value
        for index, node in enumerate(self._nodes):
            self._last_use.update(dict.fromkeys(node.all_input_nodes, index))
        self._eager = {node for node in self._nodes if not _is_plain(node)}  # grows as trials refuse nodes
        self._with_gradient = {node for node in self._nodes if _gets_gradient(node)}
        self._subgraphs = {  # of activation checkpoints
            child: SegmentedGraph(child, backend) for child in module.children() if isinstance(child, fx.GraphModule)
        }

        # Dynamo keeps a graph for later runs, but recordings are for one mesh.
        self._mesh: Mesh | None = None
        self._recordings: dict[int, list[_Recording]] = {}  # by the index of their first node
        self._may_compile = True

    def __call__(self, *arguments: object) -> object:
        mesh = batch_state.current
        if mesh is None or mesh.batch.in_per_shard or in_custom_function():
            return self._module(*arguments)
        mesh.batch.model.is_compiled = True
        if mesh is not self._mesh:
            self._mesh = mesh
            self._recordings = {}
            self._may_compile = True

        has_empty_shards = _has_empty_shards(mesh, arguments)
        values: Values = dict(zip(self._nodes, arguments, strict=False))  # the first nodes stand for the arguments
        index = len(arguments)
        while self._nodes[index].op != "output":
            node = self._nodes[index]
            found = None
            if not (has_empty_shards or node in self._eager or transforms.are_active(mesh)):
                found = self._segment_at(index, values, mesh)
            if found is None:
                values[node] = self._run_eagerly(node, values)
                used = node.all_input_nodes
                index += 1
            else:
                segment, match = found
                values.update(zip(segment.outputs, segment(_values_of(segment.inputs, values), match), strict=True))
                used = segment.inputs
                index += segment.length
            for each in used:  # free what no later node needs
                if self._last_use[each] < index:
                    del values[each]
        return filled_in(self._nodes[index].args[0], values)

    def _run_eagerly(self, node: fx.Node, values: Values) -> object:
        if node.op == "get_attr":
            return attrgetter(str(node.target))(self._module)
        if node.op == "call_module":
            args, kwargs = filled_in((node.args, node.kwargs), values)
            return self._module.get_submodule(str(node.target))(*args, **kwargs)
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:  # by itself it would recompute nothing
            subgraph, *args = filled_in(node.args, values)
            return checkpoint(self._subgraphs[subgraph], *args, use_reentrant=False)
        return call_node(node, values)

    def _segment_at(self, index: int, values: Values, mesh: Mesh) -> tuple[Segment, Match] | None:
        """Return a segment that starts at this node and fits the values. None if the node has to run eagerly."""
        modes = _Modes.current(mesh)
        recordings = self._recordings.setdefault(index, [])
        for recording in recordings:
            if recording.modes == modes:
                match = _match(recording.segment, values)
                if match is not None:
                    return recording.segment, match

        if len(recordings) >= MOST_RECORDINGS:
            self._may_compile = False
        if not self._may_compile:
            return None
        segment = self._compile_at(index, values, mesh)
        if segment is None:
            return None
        recordings.append(_Recording(modes, segment))
        match = _match(segment, values)
        if match is None:
            return None
        return segment, match

    def _compile_at(self, index: int, values: Values, mesh: Mesh) -> Segment | None:
        """Compile the longest segment that starts at this node. None if no segment can hold the node."""
        while self._nodes[index] not in self._eager:
            real_values = dict(zip(values, _values_of(values, values), strict=True))
            candidates = list(takewhile(lambda node: node not in self._eager, self._nodes[index:]))
            trial = Trial(mesh, candidates, real_values)
            if trial.refused is not None:
                # It may have left its mark on the fakes, so the trial is repeated without it.
                self._eager.add(trial.refused)
                continue
            stop = index + len(trial.nodes)
            outputs = [node for node in trial.nodes if self._last_use.get(node, 0) >= stop]
            eager_outputs = trial.eager_outputs(outputs, self._with_gradient)
            if not eager_outputs:
                return Segment(mesh, trial, outputs, self._backend)
            self._eager |= eager_outputs
        return None


def _has_empty_shards(mesh: Mesh, arguments: Iterable[object]) -> bool:
    if mesh.batch.rows < mesh.shard_count:
        return True
    return any(type(x) is Sharded and not x.partition.min_extent for x in arguments)


def _match(segment: Segment, values: Values) -> Match | None:
    return segment.pattern.match(tuple(map(form_of, _values_of(segment.inputs, values))))


def _values_of(nodes: Iterable[fx.Node], values: Values) -> list[object]:
    """Return these nodes' values, as a function should get them."""
    found = []
    for node in nodes:
        value = values[node]
        if type(value) is Sharded and value.link_is_stale:
            value = views.refresh_link(value)
        found.append(value)
    return found


def _is_plain(node: fx.Node) -> bool:
    """Whether a node is a plain call on tensors, which a segment may hold."""
    if node.op != "call_function":
        return node.op == "call_method"
    is_operator = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_operator or getattr(node.target, "__module__", None) in _PLAIN_MODULES


def _gets_gradient(node: fx.Node) -> bool:
    examples = tree_leaves(node.meta.get("example_value"))
    return any(getattr(example, "requires_grad", False) for example in examples)
