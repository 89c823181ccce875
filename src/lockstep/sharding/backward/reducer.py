"""All-reduces the weights' gradients, in buckets that travel while the backward pass goes on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lockstep.sharding import buckets, strides
from lockstep.sharding.backward.accumulation import Accumulation
from lockstep.sharding.memory import tensors_on
from lockstep.sharding.mesh import Mesh

# The first layers' all-reduce starts last, and nothing hides its time. So a model gets many buckets, within limits,
# and the first is a small one.
BUCKETS = 16
LEAST_BUCKET_BYTES = 4 * 2**20
BUCKET_BYTES = 25 * 2**20

Terms = dict[int, list[Tensor]]  # by a weight's number, its gradient from each local shard


class _Pass:
    """One backward pass. Weights and buckets go by their numbers. `expected` are the weights that it will reach."""

    def __init__(self, expected: list[int], bucket_of: dict[int, int]) -> None:
        self.expected_hash = hash(tuple(expected))  # the ranks compare it
        self.missing = Counter(bucket_of[number] for number in expected)  # how many weights each bucket waits for
        self.terms: defaultdict[int, Terms] = defaultdict(dict)  # of the buckets that have not started
        self.sums: dict[int, Tensor] = {}  # by weight
        self.waits: list[Callable[[], None]] = []  # the sums hold their values once these have been called


class Reducer:
    """Gets each weight's gradients from its node in `nodes`, and starts a bucket when the last of them has come.

    A weight's number is its index in `weights`. replicas/weights.py makes the nodes.
    """

    def __init__(self, mesh: Mesh, weights: Sequence[Tensor]) -> None:
        self.mesh = mesh
        self.nodes: dict[int, Node] = {}
        self.accumulation = Accumulation(mesh)
        self._weights = weights
        self._bucket_of = _assign_buckets(weights)
        self._flats: dict[int, Tensor] = {}  # each bucket's memory
        self._passes: dict[int, _Pass] = {}  # by task, since a reentrant checkpoint runs one pass inside another

    def add(self, number: int, terms: list[Tensor] | None) -> None:
        """Take a weight's gradients, one for each local shard. With None, its bucket goes without it."""
        state = self._current_pass()
        bucket_id = self._bucket_of[number]
        weight = self._weights[number]
        is_accumulating = self.accumulation.defers or self.accumulation.terms
        if terms is not None and is_accumulating and not _has_hooks(weight):
            terms = self.accumulation.add(weight, terms)
        if terms is not None:
            state.terms[bucket_id][number] = terms
        state.missing[bucket_id] -= 1
        if state.missing[bucket_id] <= 0 and bucket_id in state.terms:
            self._start_all_reduce(state, bucket_id)

    def take_sum(self, number: int) -> Tensor | None:
        """Return a weight's gradient, summed over all shards. Call once all weights have been added."""
        state = self._current_pass()
        for bucket_id in sorted(state.terms):
            self._start_all_reduce(state, bucket_id)
        while state.waits:
            wait = state.waits.pop()
            wait()
        return state.sums.pop(number, None)

    def end_batch(self) -> None:
        self._passes.clear()

    def close(self) -> None:
        self.nodes.clear()
        self._flats.clear()

    def _current_pass(self) -> _Pass:
        task = torch._C._current_graph_task_id()
        if task not in self._passes:
            expected = [number for number, node in self.nodes.items() if torch._C._will_engine_execute_node(node)]
            self._passes[task] = _Pass(sorted(expected), self._bucket_of)
        return self._passes[task]

    def _start_all_reduce(self, state: _Pass, bucket_id: int) -> None:
        peers = self.mesh.peers
        assert peers is not None
        terms = state.terms.pop(bucket_id)
        numbers = sorted(terms)
        self.mesh.sync.begin_op(*numbers, state.expected_hash)
        self.mesh.sync.announce(("gradients", *numbers), "the backward pass")

        by_weight = [terms[number] for number in numbers]
        shapes = [terms[number][0].shape for number in numbers]
        weight_strides = [self._weights[number].stride() for number in numbers]
        bucket = buckets.Bucket(numbers, shapes, list(map(_gradient_strides, shapes, weight_strides)))
        if self.mesh.ordered:  # each shard's terms travel apart, to be added in the shards' order
            flats = []
            for of_shard in zip(*by_weight, strict=True):
                flat = self._flat_for(bucket_id, of_shard[0], bucket.length)
                bucket.fill(flat, of_shard)
                flats.append(flat)
            sums = bucket.views(peers.all_reduce_in_order(flats))
        else:
            local_sums = [reduce(torch.add, of_weight) for of_weight in by_weight]
            flat = self._flat_for(bucket_id, local_sums[0], bucket.length)
            sums = bucket.fill(flat, local_sums)
            state.waits.append(peers.all_reduce_async(flat))
        state.sums.update(zip(numbers, sums, strict=True))

    def _flat_for(self, bucket_id: int, like: Tensor, length: int) -> Tensor:
        """Return memory for a bucket. The last one serves again, unless someone still holds a tensor on it."""
        flat = self._flats.get(bucket_id)
        if flat is None or (flat.dtype, len(flat)) != (like.dtype, length) or tensors_on(flat.untyped_storage()) > 1:
            flat = like.new_empty(length)
            self._flats[bucket_id] = flat
        return flat.detach()  # another tensor, so that `tensors_on` counts its holder


def _has_hooks(weight: Tensor) -> bool:
    """A weight's hooks must see each batch's whole gradient, also while gradients accumulate."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


@lru_cache(4096)
def _gradient_strides(shape: torch.Size, weight_strides: tuple[int, ...]) -> tuple[int, ...]:
    """A gradient must lie in memory as its weight does, or autograd would copy it."""
    if len(weight_strides) != len(shape):
        return strides.dense(shape, range(len(shape)))
    return strides.dense(shape, strides.order_of(weight_strides))


def _assign_buckets(weights: Sequence[Tensor]) -> dict[int, int]:
    """Return each weight's bucket, by the weight's number."""
    even_size = sum(weight.nbytes for weight in weights) // BUCKETS
    size = min(max(even_size, LEAST_BUCKET_BYTES), BUCKET_BYTES)
    bucket_of = {}
    for bucket_id, numbers in enumerate(buckets.assign(weights, size, first_size=LEAST_BUCKET_BYTES // 4)):
        bucket_of.update(dict.fromkeys(numbers, bucket_id))
    return bucket_of
