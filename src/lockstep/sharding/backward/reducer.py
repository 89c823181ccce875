"""Adds up the weights' gradients over the ranks, by buckets that travel while the backward pass goes on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lockstep.sharding import strides
from lockstep.sharding.backward.accumulation import Accumulation
from lockstep.sharding.memory import tensors_on
from lockstep.sharding.mesh import Mesh

# The first layers' sum starts last, and nothing hides its time. So a model gets many buckets, within limits.
BUCKETS = 16
LEAST_BUCKET_BYTES = 4 * 2**20
BUCKET_BYTES = 25 * 2**20
ALIGNMENT = 64  # CUDA kernels add in another order when a tensor is not aligned


class _Pass:
    """One backward pass. Weights and buckets go by their numbers."""

    def __init__(self, expected: list[int], bucket_of: list[int]) -> None:
        self.mark = hash(tuple(expected))  # stands for the weights that the pass will reach
        self.missing = Counter(bucket_of[number] for number in expected)
        self.terms: defaultdict[int, dict[int, list[Tensor]]] = defaultdict(dict)  # of buckets that have not started
        self.sums: dict[int, Tensor] = {}
        self.waits: list[Callable[[], None]] = []  # the sums hold their values once these have been called


class Reducer:
    """Gets each weight's gradients from its node in `nodes`, and starts a bucket when the last of them has come."""

    def __init__(self, mesh: Mesh, weights: Sequence[Tensor]) -> None:
        self.mesh = mesh
        self.nodes: dict[int, Node] = {}
        self.accumulation = Accumulation(mesh)
        self._weights = weights
        self._bucket_of = _assign_buckets(weights)
        self._flats: dict[int, Tensor] = {}
        self._passes: dict[int, _Pass] = {}  # a reentrant checkpoint runs one pass inside another

    def add(self, number: int, terms: list[Tensor] | None) -> None:
        """Take a weight's gradients, one for each local shard. With None, its bucket goes without it."""
        this = self._pass()
        bucket = self._bucket_of[number]
        weight = self._weights[number]
        if terms is not None and (self.accumulation.keeps or self.accumulation.own) and not _has_hooks(weight):
            terms = self.accumulation.add(weight, terms)
        if terms is not None:
            this.terms[bucket][number] = terms
        this.missing[bucket] -= 1
        if this.missing[bucket] <= 0 and bucket in this.terms:
            self._start(this, bucket)

    def take_sum(self, number: int) -> Tensor | None:
        """A weight's gradient, once all weights have been added."""
        this = self._pass()
        for bucket in sorted(this.terms):
            self._start(this, bucket)
        while this.waits:
            this.waits.pop()()
        return this.sums.pop(number, None)

    def end_batch(self) -> None:
        self._passes.clear()

    def close(self) -> None:
        self.nodes.clear()
        self._flats.clear()

    def _pass(self) -> _Pass:
        task = torch._C._current_graph_task_id()
        if task not in self._passes:
            expected = [number for number, node in self.nodes.items() if torch._C._will_engine_execute_node(node)]
            self._passes[task] = _Pass(sorted(expected), self._bucket_of)
        return self._passes[task]

    def _start(self, this: _Pass, bucket: int) -> None:
        peers = self.mesh.peers
        assert peers is not None
        numbers, terms = zip(*sorted(this.terms.pop(bucket).items()), strict=True)
        self.mesh.sync.begin_op(*numbers, this.mark)
        self.mesh.sync.announce(("gradients", *numbers), "the backward pass")

        places = []
        length = 0
        for number, (first, *_) in zip(numbers, terms, strict=True):
            places.append((first.shape, _dense_strides(first.shape, self._weights[number].stride()), length))
            length += first.numel() + -first.numel() % ALIGNMENT

        def packed(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
            flat = self._flat_for(bucket, tensors[0], length)
            views = [flat.as_strided(*place) for place in places]
            torch._foreach_copy_(views, list(tensors))
            return flat, views

        if self.mesh.ordered:
            flat = peers.sum_in_order([packed(of_shard)[0] for of_shard in zip(*terms, strict=True)])
            sums = [flat.as_strided(*place) for place in places]
        else:
            flat, sums = packed([reduce(torch.add, each) for each in terms])
            this.waits.append(peers.start_sum(flat))
        this.sums.update(zip(numbers, sums, strict=True))

    def _flat_for(self, bucket: int, like: Tensor, length: int) -> Tensor:
        """A bucket's memory. The last step's serves again, unless someone still holds one of its gradients."""
        flat = self._flats.get(bucket)
        if flat is None or (flat.dtype, len(flat)) != (like.dtype, length) or tensors_on(flat.untyped_storage()) > 1:
            flat = self._flats[bucket] = like.new_empty(length)
        return flat.detach()


def _has_hooks(weight: Tensor) -> bool:
    """They must see each batch's whole gradient, also while gradients accumulate."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


@lru_cache(4096)
def _dense_strides(shape: torch.Size, of_weight: tuple[int, ...]) -> tuple[int, ...]:
    """A gradient lies in memory as its weight does, or autograd would copy it."""
    return strides.dense(shape, strides.order_of(of_weight) if len(of_weight) == len(shape) else range(len(shape)))


def _assign_buckets(weights: Sequence[Tensor]) -> list[int]:
    """Each weight's bucket. One holds neighbours of one dtype and device."""
    size = min(max(sum(weight.nbytes for weight in weights) // BUCKETS, LEAST_BUCKET_BYTES), BUCKET_BYTES)
    buckets: list[int] = []
    room = 0
    kind = None
    for weight in weights:
        if room <= 0 or (weight.dtype, weight.device) != kind:
            buckets.append(buckets[-1] + 1 if buckets else 0)
            room = size if buckets[-1] else LEAST_BUCKET_BYTES // 4
            kind = (weight.dtype, weight.device)
        else:
            buckets.append(buckets[-1])
        room -= weight.nbytes
    return buckets
