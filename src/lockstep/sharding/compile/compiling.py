"""`torch.compile` on batches that are cut. Dynamo takes a sharded tensor for a plain one, and its graph comes to us.

See Note [Segments].
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import takewhile
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch._C._dynamo import eval_frame
from torch._dynamo.callback import callback_handler
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.builder import VariableBuilder
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from lockstep.patches import patch
from lockstep.sharding import batch_state, patches, steps, transforms, views
from lockstep.sharding.compile import segments
from lockstep.sharding.compile.forms import Match, form_of
from lockstep.sharding.compile.segments import Segment, Trial
from lockstep.sharding.costs import WorkCounter
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, in_function

MOST_RECORDINGS = 8  # of one segment. Inputs that fit none of them run eagerly.

# Where plain functions of tensors live. Others switch a mode, or hide a backward pass of their own.
_PLAIN_MODULES = {"_operator", "builtins", "math", "torch", "torch.functional", "torch.nn.functional", steps.__name__}
_PLAIN_MODULES |= {f"torch._C.{name}" for name in ("_nn", "_special", "_linalg", "_fft")}


class Dynamo:
    """Once a run compiles something, the user's backend gets the work on the shards in place of the graph.

    Dynamo is patched for that when it first starts to compile, and is restored when `undo` is closed.
    """

    def __init__(self, mesh: Mesh, undo: ExitStack) -> None:
        self._mesh = mesh
        self._undo = undo.enter_context(ExitStack())
        self._is_patched = False
        self._undo.callback(self._stop_listening)
        _skip(torch.autograd.graph._engine_run_backward)
        self._undo.callback(_skip, torch.autograd.graph._engine_run_backward, eval_frame._FrameAction.DEFAULT)
        self.listen()

    def listen(self) -> None:
        """Call before each batch, since `torch.compiler.reset` drops all listeners."""
        if self._patch not in callback_handler.start_callbacks:
            callback_handler.register_start_callback(self._patch)

    def _stop_listening(self) -> None:
        with suppress(ValueError):
            callback_handler.remove_start_callback(self._patch)

    def _patch(self, *_: object) -> None:
        self._mesh.batch.model.is_compiled = True
        if self._is_patched:
            return
        self._is_patched = True
        stock = OutputGraph.call_user_compiler

        def call_user_compiler(output: Any, module: fx.GraphModule, inputs: list) -> Any:
            cuts = any(node.target is steps.cut_if_worth for node in module.graph.nodes)
            if cuts or any(type(x) is Sharded for x in inputs):
                return Graph(module, output.compiler_fn).__call__
            return stock(output, module, inputs)

        patch(OutputGraph, "call_user_compiler", call_user_compiler, self._undo)
        VariableBuilder._type_dispatch()[Sharded] = _wrap_as_plain
        self._undo.callback(VariableBuilder._type_dispatch().pop, Sharded, None)


def _skip(function: Any, action: eval_frame._FrameAction = eval_frame._FrameAction.SKIP) -> None:
    """After a graph break Dynamo compiles each frame that starts. It must leave the rules and the collectives alone."""
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(action, action))


for _name in ("__torch_function__", "__torch_dispatch__", "size", "dim", "__len__"):
    _skip(getattr(Sharded, _name))
_skip(patches.set_attribute)
_skip(WorkCounter.__torch_function__)


def _wrap_as_plain(builder: Any, x: Any) -> Any:
    x.__class__ = Tensor
    try:
        return builder.wrap_tensor(x)
    finally:
        x.__class__ = Sharded


class Graph:
    """Runs a captured graph by segments, each of which is compiled when it is first reached."""

    def __init__(self, module: fx.GraphModule, backend: Callable) -> None:
        self.module, self.backend = module, backend
        self.nodes = list(module.graph.nodes)
        self.last_use = {used: at for at, node in enumerate(self.nodes) for used in node.all_input_nodes}
        self.eager = {node for node in self.nodes if not _is_plain(node)}
        self.trained = {node for node in self.nodes if _gets_gradient(node)}
        self.blocks = {child: Graph(child, backend) for child in module.children() if isinstance(child, fx.GraphModule)}
        self.mesh: Mesh | None = None

    def __call__(self, *arguments: Any) -> Any:
        mesh = batch_state.current
        if mesh is None or mesh.batch.in_per_shard or in_function():
            return self.module(*arguments)
        mesh.batch.model.is_compiled = True
        if mesh is not self.mesh:
            self.mesh, self.compiles = mesh, True
            self.segments: dict[int, list[tuple[tuple, Segment]]] = {}  # by where they start
        has_empty_shards = mesh.batch.rows < mesh.shard_count or any(
            type(x) is Sharded and not x.partition.fewest for x in arguments
        )
        values, at = dict(zip(self.nodes, arguments, strict=False)), len(arguments)
        while (node := self.nodes[at]).op != "output":
            is_eager = has_empty_shards or node in self.eager or transforms.are_active(mesh)
            if is_eager or (found := self._segment(at, values, mesh)) is None:
                values[node], used, at = self._run(node, values), node.all_input_nodes, at + 1
            else:
                segment, match = found
                values.update(zip(segment.outputs, segment(_given(segment.inputs, values), match), strict=True))
                used, at = segment.inputs, at + segment.length
            for each in used:
                if self.last_use[each] < at:
                    del values[each]
        return segments.filled_in(node.args[0], values)

    def _run(self, node: Any, values: dict) -> Any:
        if node.op == "get_attr":
            return attrgetter(node.target)(self.module)
        if node.op == "call_module":
            args, kwargs = segments.filled_in((node.args, node.kwargs), values)
            return self.module.get_submodule(node.target)(*args, **kwargs)
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:  # by itself it would recompute nothing
            block, *args = segments.filled_in(node.args, values)
            return checkpoint(self.blocks[block], *args, use_reentrant=False)
        return segments.call(node, values)

    def _segment(self, at: int, values: dict, mesh: Mesh) -> tuple[Segment, Match] | None:
        kind = mesh.device.type
        modes = (
            mesh.batch.rows,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        )
        known = self.segments.setdefault(at, [])
        for its_modes, segment in known:
            if its_modes == modes and (match := _match(segment, values)):
                return segment, match
        self.compiles &= len(known) < MOST_RECORDINGS
        while self.compiles and self.nodes[at] not in self.eager:
            real = dict(zip(values, _given(list(values), values), strict=True))
            trial = Trial(mesh, list(takewhile(lambda node: node not in self.eager, self.nodes[at:])), real)
            stop = at + len(trial.nodes)
            outputs = [node for node in trial.nodes if self.last_use.get(node, 0) >= stop]
            # A node that was refused may have left its mark on the fakes, so the trial is repeated without it.
            if left_out := {trial.refused} if trial.refused else trial.stuck(outputs, self.trained):
                self.eager |= left_out
            else:
                segment = Segment(mesh, trial, outputs, self.backend)
                known.append((modes, segment))
                match = _match(segment, values)
                return match and (segment, match)
        return None


def _match(segment: Segment, values: dict) -> Match | None:
    return segment.pattern.match(tuple(map(form_of, _given(segment.inputs, values))))


def _given(nodes: list[fx.Node], values: dict) -> list[Any]:
    return [views.refresh_link(x) if type(x := values[node]) is Sharded and x.link_is_stale else x for node in nodes]


def _is_plain(node: fx.Node) -> bool:
    if node.op != "call_function":
        return node.op == "call_method"
    is_operator = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_operator or getattr(node.target, "__module__", None) in _PLAIN_MODULES


def _gets_gradient(node: fx.Node) -> bool:
    return any(getattr(x, "requires_grad", False) for x in tree_leaves(node.meta.get("example_value")))
