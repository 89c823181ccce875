"""Patches Dynamo, so that it takes a sharded tensor for a plain one and hands its graph to us.

See Note [Segments] for what then happens to the graph.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch
from torch import Tensor, fx
from torch._C._dynamo import eval_frame
from torch._dynamo.callback import callback_handler
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.builder import VariableBuilder

from lockstep.patches import patch
from lockstep.sharding import interceptors, splitting
from lockstep.sharding.compile.graphs import SegmentedGraph
from lockstep.sharding.costs.work_counter import WorkCounter
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded


class Dynamo:
    """Once a run compiles something, the user's backend gets the work on the shards in place of the graph.

    Dynamo is patched for that when it first starts to compile, and is restored when `undo` is closed.
    """

    def __init__(self, mesh: Mesh, undo: ExitStack) -> None:
        self._mesh = mesh
        self._undo = undo.enter_context(ExitStack())  # so that later patches are undone at this place in the order
        self._is_patched = False
        self._undo.callback(self._stop_listening)
        run_backward = torch.autograd.graph._engine_run_backward
        _never_compile(run_backward)
        self._undo.callback(_set_frame_action, run_backward, eval_frame._FrameAction.DEFAULT)
        self.listen()

    def listen(self) -> None:
        """Call before each batch, since `torch.compiler.reset` drops all listeners."""
        if self._on_compile not in callback_handler.start_callbacks:
            callback_handler.register_start_callback(self._on_compile)

    def _stop_listening(self) -> None:
        with suppress(ValueError):  # a reset has dropped it already
            callback_handler.remove_start_callback(self._on_compile)

    def _on_compile(self, *_: object) -> None:
        self._mesh.batch.model.is_compiled = True
        if not self._is_patched:
            self._is_patched = True
            _take_over_graphs(self._undo)
            _trace_sharded_as_plain(self._undo)


def _take_over_graphs(undo: ExitStack) -> None:
    """Have a graph that gets or makes sharded tensors run by segments. Any other goes to the backend as it is."""
    stock = OutputGraph.call_user_compiler

    def call_user_compiler(output: OutputGraph, module: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
        may_split = any(node.target is splitting.split_if_worth for node in module.graph.nodes)
        if may_split or any(type(x) is Sharded for x in inputs):
            assert output.compiler_fn is not None
            return SegmentedGraph(module, output.compiler_fn).__call__
        return stock(output, module, inputs)

    patch(OutputGraph, "call_user_compiler", call_user_compiler, undo)


def _trace_sharded_as_plain(undo: ExitStack) -> None:
    """Add `Sharded` to Dynamo's table of how to wrap each class. Otherwise it would trace into our rules."""
    stock = VariableBuilder._type_dispatch

    def type_dispatch() -> dict[object, Callable[..., object]]:
        return {**stock(), Sharded: _wrap_as_plain}

    patch(VariableBuilder, "_type_dispatch", staticmethod(type_dispatch), undo)


def _wrap_as_plain(builder: VariableBuilder, x: Tensor) -> object:
    x.__class__ = Tensor
    try:
        return builder.wrap_tensor(x)
    finally:
        x.__class__ = Sharded


def _never_compile(function: Callable[..., object]) -> None:
    """Keep Dynamo out of a function and all that it calls. After a graph break it compiles each frame that starts."""
    _set_frame_action(function, eval_frame._FrameAction.SKIP)


def _set_frame_action(function: Callable[..., object], action: eval_frame._FrameAction) -> None:
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(action, action))


# The ways into the rules and the collectives. These functions are Lockstep's own, so there is nothing to undo.
for _name in ("__torch_function__", "__torch_dispatch__", "size", "dim", "__len__"):
    _never_compile(getattr(Sharded, _name))
_never_compile(interceptors.set_attribute)
_never_compile(WorkCounter.__torch_function__)
