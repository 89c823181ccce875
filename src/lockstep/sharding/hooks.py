"""A hook on a sharded tensor, which must see the whole gradient."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding import collectives, views
from lockstep.sharding.tensor import Sharded, from_gradients, placement_of


class ShardsHook:
    """Calls a hook with the whole gradient. It is also the handle that removes the hook.

    Autograd shows a shard's gradient only on that shard's turn. So where this process holds several, each user of a
    shard reports what it sends. Users were made later than all the shards, and so have run when the first turn comes.
    """

    def __init__(self, x: Sharded, hook: Callable) -> None:
        self.hook, self.place, self.op_hash, self.mesh = hook, placement_of(x), x.op_hash, x.partition.mesh
        self.edges = {(shard.grad_fn, shard.output_nr): at for at, shard in enumerate(x.local_shards)}
        self.removed = False
        self._registered, self._listening = ExitStack(), ExitStack()
        self._task, self._seen = -1, set[Any]()
        self._sent: list[Any] = []
        self._results: Any = None
        self._from_replicated: Tensor | None = None
        for at, shard in enumerate(x.local_shards):
            self._registered.callback(shard.register_hook(partial(self._on_turn, at)).remove)
        self.mesh.batch.hooks.append(self)

    def remove(self) -> None:
        self.removed = True
        self._registered.close()
        self._listening.close()

    def __enter__(self) -> "ShardsHook":
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()

    def release(self) -> None:
        """Call after the batch. The nodes hold this hook, so it must let go of them or they are never freed."""
        self._listening.close()
        self.edges, self._seen, self._sent, self._results = {}, set(), [], None

    def watch_replicated(self, replicated: Tensor) -> None:
        """A view that has become whole gets a second piece of its gradient, which then joins the first."""
        if not self.removed:
            self._registered.callback(replicated.register_hook(self._on_replicated).remove)

    def _on_replicated(self, gradient: Tensor) -> Any:
        if not any(torch._C._will_engine_execute_node(node) for node, _ in self.edges):
            return collectives.full_tensor(self.hook(gradient))
        self._from_replicated = gradient
        return torch.zeros_like(gradient)

    def prepare(self) -> None:
        """Listen to the users among the nodes that follow the running one."""
        if len(self.edges) < 2 or self.removed:
            return
        if self._task != (task := torch._C._current_graph_task_id()):
            self._task, self._sent, self._results, self._seen = task, [None] * len(self.edges), None, set()
            self._listening.close()
        nodes: list[Any] = [torch._C._current_autograd_node()]
        for node in nodes:
            if node is not None and node not in self._seen:
                self._seen.add(node)
                edges = node.next_functions
                if uses := [(slot, self.edges[edge]) for slot, edge in enumerate(edges) if edge in self.edges]:
                    # Through the base class, since a Join's node refuses the user's hooks.
                    kind: Any = torch._C._FunctionBase if isinstance(node, torch._C._FunctionBase) else type(node)
                    self._listening.callback(kind.register_hook(node, partial(self._on_sent, uses)).remove)
                nodes += [following for following, _ in edges]

    def _on_sent(self, uses: list[tuple[int, int]], gradients: tuple, _: tuple) -> None:
        for slot, at in uses:
            if gradients[slot] is not None:
                self._sent[at] = gradients[slot] if self._sent[at] is None else self._sent[at] + gradients[slot]

    def _on_turn(self, at: int, gradient: Tensor | None) -> Tensor | None:
        shard_dim, partition, _ = self.place
        if len(partition.local_extents) == 1 or self._results is None:
            self.mesh.sync.begin_op(self.op_hash)
            whole: Any = from_gradients([gradient] if len(partition.local_extents) == 1 else self._given(), *self.place)
            if whole is None:
                return None
            if self._from_replicated is not None:
                whole, self._from_replicated = whole + self._from_replicated, None
            result = whole if (answer := self.hook(whole)) is None else answer
            is_stale = type(result) is Sharded and result.link_is_stale
            self._results = collectives.local_shards_of(
                views.refresh_link(result) if is_stale else result, shard_dim, partition
            )
        return self._results[at]

    def _given(self) -> list[Any]:
        """Hooks on the same shards follow each other, so a later one starts from the earlier one's results."""
        before = self.mesh.batch.hooks[: self.mesh.batch.hooks.index(self)]
        earlier = [each for each in before if each.edges == self.edges and not each.removed]
        return earlier[-1]._results if earlier else self._sent
