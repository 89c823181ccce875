"""A hook on a sharded tensor, which must see the whole gradient."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lockstep.messages import UsageError
from lockstep.sharding import views
from lockstep.sharding.communication import collectives
from lockstep.sharding.lines import user_line
from lockstep.sharding.tensor import Sharded, from_gradients, placement_of

GradientHook = Callable[[Tensor], Tensor | None]


class BatchHook:
    """The user's hook, for as long as its batch lasts.

    Such a function often holds the tensor, whose graph holds the function. Python's collector cannot see that cycle
    through our nodes, so the end of the batch breaks it.
    """

    def __init__(self, x: Sharded, function: GradientHook) -> None:
        self._function: GradientHook | None = function
        self._line = user_line()
        x.partition.mesh.batch.at_end.callback(self._release)

    def _release(self) -> None:
        self._function = None

    def function(self) -> GradientHook:
        """Return the user's function, or raise if its batch is over."""
        if self._function is None:
            raise UsageError(
                f"A backward pass has reached the hook from {self._line}, whose batch is over. Call detach() on what "
                "you keep for a later batch, or register the hook on a tensor of that batch."
            )
        return self._function

    def __call__(self, gradient: Tensor) -> Tensor | None:
        return self.function()(gradient)


@dataclass
class _Pass:
    """What a hook knows of one backward pass. A reentrant checkpoint runs one pass inside another."""

    gradients: list[Tensor | None]  # that each local shard's consumers have sent it so far
    seen: set[Node] = field(default_factory=set)  # in the search for those consumers
    results: list[Tensor] | None = None  # of the user's hook, for each local shard
    from_replicated: Tensor | None = None  # see `watch_replicated`


class _Use(NamedTuple):
    """One of a node's inputs that is a shard of the hooked tensor."""

    input_index: int
    local_index: int


class ShardsHook:
    """Calls the user's hook once, with the whole gradient. It is also the handle that removes the hook.

    Autograd shows a shard's gradient only on that shard's turn. So where this process holds several, each consumer of
    a shard (a node that took it as an input) reports what it sends. Consumers were made later than all the shards, and
    so have run when the first shard's turn comes.
    """

    def __init__(self, x: Sharded, function: GradientHook) -> None:
        self._hook = BatchHook(x, function)
        self._placement = placement_of(x)
        self._op_hash = x.op_hash
        self._mesh = x.partition.mesh
        # Each local shard's index, by its edge in the graph
        self._shard_at = {(shard.grad_fn, shard.output_nr): index for index, shard in enumerate(x.local_shards)}
        self._is_removed = False
        self._tensor_hooks = ExitStack()  # ours, on the shards
        self._consumer_hooks = ExitStack()
        self._passes: dict[int, _Pass] = {}  # by the id of autograd's task
        for index, shard in enumerate(x.local_shards):
            handle = shard.register_hook(partial(self._on_shard, index))
            self._tensor_hooks.callback(handle.remove)
        self._mesh.batch.hooks.append(self)
        self._mesh.batch.at_end.callback(self._release)

    def remove(self) -> None:
        self._is_removed = True
        self._tensor_hooks.close()
        self._consumer_hooks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _release(self) -> None:
        """The nodes hold this hook, so it must let go of them or they are never freed."""
        self._mesh.batch.hooks.remove(self)
        self._consumer_hooks.close()
        self._passes.clear()
        self._shard_at = {}

    def _current_pass(self) -> _Pass:
        task = torch._C._current_graph_task_id()
        if task not in self._passes:
            self._passes[task] = _Pass([None] * len(self._shard_at))
        return self._passes[task]

    def watch_replicated(self, replicated: Tensor) -> None:
        """A view that has been replicated gets a second piece of its gradient there. Add that to the shards' piece."""
        if not self._is_removed:
            handle = replicated.register_hook(self._on_replicated)
            self._tensor_hooks.callback(handle.remove)

    def _on_replicated(self, gradient: Tensor) -> Tensor | None:
        reaches_shards = any(torch._C._will_engine_execute_node(node) for node, _ in self._shard_at)
        if not reaches_shards:  # then this is the whole gradient
            return collectives.full_tensor(self._hook(gradient))
        self._current_pass().from_replicated = gradient
        return torch.zeros_like(gradient)

    def prepare(self) -> None:
        """Listen to the shards' consumers among the nodes that follow the running one."""
        if len(self._shard_at) < 2 or self._is_removed:
            return
        state = self._current_pass()
        nodes: list[Node | None] = [torch._C._current_autograd_node()]
        for node in nodes:  # the list grows as the search goes on
            if node is None or node in state.seen:
                continue
            state.seen.add(node)
            edges = node.next_functions
            uses = [_Use(index, self._shard_at[edge]) for index, edge in enumerate(edges) if edge in self._shard_at]
            if uses:
                self._listen_to(node, state, uses)
            nodes += [following for following, _ in edges]

    def _listen_to(self, consumer: Node, state: _Pass, uses: list[_Use]) -> None:
        on_sent = partial(self._on_sent, state, uses)
        if isinstance(consumer, torch._C._FunctionBase):
            # Through the base class, since a Join's node refuses the user's hooks.
            handle = torch._C._FunctionBase.register_hook(consumer, on_sent)
        else:
            handle = consumer.register_hook(on_sent)
        self._consumer_hooks.callback(handle.remove)

    def _on_sent(self, state: _Pass, uses: list[_Use], sent: Sequence[Tensor | None], _: object) -> None:
        if state is not self._current_pass():  # the graph was retained, and the new pass listens by itself
            return
        for use in uses:
            gradient = sent[use.input_index]
            if gradient is None:
                continue
            earlier = state.gradients[use.local_index]
            state.gradients[use.local_index] = gradient if earlier is None else earlier + gradient

    def _on_shard(self, local_index: int, gradient: Tensor | None) -> Tensor | None:
        """Return a shard's gradient as the user's hook leaves it. That hook runs on the first shard's turn."""
        function = self._hook.function()
        state = self._current_pass()
        if state.results is None:
            state.results = self._run(function, state, gradient)
        if state.results is None:
            return None
        return state.results[local_index]

    def _run(self, function: GradientHook, state: _Pass, gradient: Tensor | None) -> list[Tensor] | None:
        """Call the user's hook, and return the local shards of its result. None if there is no gradient."""
        self._mesh.sync.begin_op(self._op_hash)
        shards = [gradient] if len(self._shard_at) == 1 else self._incoming_gradients()
        whole: Tensor | None = from_gradients(shards, self._placement)
        if whole is None:
            return None
        if state.from_replicated is not None:
            whole = whole + state.from_replicated
        result = function(whole)
        if result is None:
            result = whole
        if type(result) is Sharded and result.link_is_stale:
            result = views.refresh_link(result)
        return collectives.local_shards_of(result, self._placement.shard_dim, self._placement.partition)

    def _incoming_gradients(self) -> Sequence[Tensor | None]:
        """Hooks on the same shards follow each other, so a later one starts from the earlier one's results."""
        hooks = self._mesh.batch.hooks
        before = hooks[: hooks.index(self)]
        earlier = [hook for hook in before if hook._shard_at == self._shard_at and not hook._is_removed]
        if earlier:
            results = earlier[-1]._current_pass().results
            if results:
                return results
        return self._current_pass().gradients
