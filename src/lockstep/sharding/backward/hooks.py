"""A hook on a sharded tensor, which must see the whole gradient."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lockstep.messages import UsageError
from lockstep.sharding import views
from lockstep.sharding.communication import collectives
from lockstep.sharding.lines import user_line
from lockstep.sharding.tensor import Sharded, from_gradients, placement_of


class BatchHook:
    """The user's function, for as long as its batch lasts.

    Such a function often holds the tensor, whose graph holds the function. Python's collector cannot see that cycle
    through our nodes, so the end of the batch breaks it.
    """

    def __init__(self, x: Sharded, function: Callable) -> None:
        self._function: Callable | None = function
        self._line = user_line()
        x.partition.mesh.batch.at_end.callback(setattr, self, "_function", None)

    def current(self) -> Callable:
        if self._function is None:
            raise UsageError(
                f"A backward pass has reached the hook from {self._line}, whose batch is over. Call detach() on what "
                "you keep for a later batch, or register the hook on a tensor of that batch."
            )
        return self._function

    def __call__(self, gradient: Tensor) -> Tensor | None:
        return self.current()(gradient)


@dataclass
class _Pass:
    """What a hook knows of one backward pass. A reentrant checkpoint runs one pass inside another."""

    sent: list[Tensor | None]  # to each shard, by its users so far
    seen: set[Node] = field(default_factory=set)
    results: list[Tensor] | None = None  # of the hook, for each shard
    from_replicated: Tensor | None = None


class ShardsHook:
    """Calls a hook with the whole gradient. It is also the handle that removes the hook.

    Autograd shows a shard's gradient only on that shard's turn. So where this process holds several, each user of a
    shard reports what it sends. Users were made later than all the shards, and so have run when the first turn comes.
    """

    def __init__(self, x: Sharded, function: Callable) -> None:
        self.hook = BatchHook(x, function)
        self.placement = placement_of(x)
        self.op_hash = x.op_hash
        self.mesh = x.partition.mesh
        self.edges = {(shard.grad_fn, shard.output_nr): at for at, shard in enumerate(x.local_shards)}
        self.removed = False
        self._registered = ExitStack()  # our hooks on the shards
        self._listening = ExitStack()  # and those on their users
        self._passes: dict[int, _Pass] = {}
        for at, shard in enumerate(x.local_shards):
            self._registered.callback(shard.register_hook(partial(self._on_turn, at)).remove)
        self.mesh.batch.hooks.append(self)
        self.mesh.batch.at_end.callback(self._release)

    def remove(self) -> None:
        self.removed = True
        self._registered.close()
        self._listening.close()

    def __enter__(self) -> "ShardsHook":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _release(self) -> None:
        """The nodes hold this hook, so it must let go of them or they are never freed."""
        self.mesh.batch.hooks.remove(self)
        self._listening.close()
        self._passes.clear()
        self.edges = {}

    def _pass(self) -> _Pass:
        return self._passes.setdefault(torch._C._current_graph_task_id(), _Pass([None] * len(self.edges)))

    def watch_replicated(self, replicated: Tensor) -> None:
        """A view that has been replicated gets a second piece of its gradient, which then joins the first."""
        if not self.removed:
            self._registered.callback(replicated.register_hook(self._on_replicated).remove)

    def _on_replicated(self, gradient: Tensor) -> Tensor | None:
        if not any(torch._C._will_engine_execute_node(node) for node, _ in self.edges):
            return collectives.full_tensor(self.hook(gradient))
        self._pass().from_replicated = gradient
        return torch.zeros_like(gradient)

    def prepare(self) -> None:
        """Listen to the users among the nodes that follow the running one."""
        if len(self.edges) < 2 or self.removed:
            return
        this = self._pass()
        nodes: list[Node | None] = [torch._C._current_autograd_node()]
        for node in nodes:
            if node is None or node in this.seen:
                continue
            this.seen.add(node)
            edges = node.next_functions
            if uses := [(slot, self.edges[edge]) for slot, edge in enumerate(edges) if edge in self.edges]:
                # Through the base class, since a Join's node refuses the user's hooks.
                kind = torch._C._FunctionBase if isinstance(node, torch._C._FunctionBase) else type(node)
                self._listening.callback(kind.register_hook(node, partial(self._on_sent, this, uses)).remove)
            nodes += [following for following, _ in edges]

    def _on_sent(self, this: _Pass, uses: list[tuple[int, int]], gradients: tuple, _: tuple) -> None:
        if this is not self._pass():  # the graph was retained, and the new pass listens by itself
            return
        for slot, at in uses:
            if gradients[slot] is not None:
                this.sent[at] = gradients[slot] if this.sent[at] is None else this.sent[at] + gradients[slot]

    def _on_turn(self, at: int, gradient: Tensor | None) -> Tensor | None:
        function = self.hook.current()
        this = self._pass()
        if this.results is None:
            self.mesh.sync.begin_op(self.op_hash)
            whole: Tensor | None = from_gradients([gradient] if len(self.edges) == 1 else self._given(), self.placement)
            if whole is None:
                return None
            if this.from_replicated is not None:
                whole = whole + this.from_replicated
            result = function(whole)
            if result is None:
                result = whole
            if type(result) is Sharded and result.link_is_stale:
                result = views.refresh_link(result)
            this.results = collectives.local_shards_of(result, self.placement.shard_dim, self.placement.partition)
        assert this.results is not None
        return this.results[at]

    def _given(self) -> list:
        """Hooks on the same shards follow each other, so a later one starts from the earlier one's results."""
        before = self.mesh.batch.hooks[: self.mesh.batch.hooks.index(self)]
        earlier = [each for each in before if each.edges == self.edges and not each.removed]
        return (earlier[-1]._pass().results if earlier else None) or self._pass().sent
