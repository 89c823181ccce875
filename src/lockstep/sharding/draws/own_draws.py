"""Draws only a shard's own part of the random numbers that one GPU would draw, by moving the generator's offset.

Note [A shard's own draws]: CUDA's generator is a counter. A kernel starts as many threads as the GPU holds at once,
and they fill the tensor in rounds, each of which uses up a few counts. So a draw that starts some counts further on is
the rest of the whole draw, from the start of a later round. Fused attention likewise gives each row counts of its own.

torch promises none of this. So each kind of draw is tried once in a run, on a small probe against the whole draw. If
they differ, every shard makes the whole draw, which is slower and gives the same numbers. A CPU always does.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from lockstep.sharding import strides
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, from_local

# How torch launches its random kernels
BLOCK = 256  # threads in a block
WORDS = 4  # counts that a thread takes at once
VECTOR_BYTES = 16  # that a thread fills at once
VECTOR = 8  # elements. With a length that is no multiple of this, dropout may take another kernel.
LARGEST_KERNEL = 2**31  # torch splits a larger draw, or indexes it in another way

ROUNDS_IN_PIECE = 8  # see `_draw_in_pieces`. That is about 80 MB on an H100.

Fill = Callable[[Tensor], Tensor]  # takes an empty tensor, and returns a draw of its shape

# The kernels that a shard can draw a part of, each with the draw that probes it
_PROBES: dict[str, Fill] = {
    "native_dropout": lambda blank: torch.native_dropout(blank, 0.5, True)[1],
    "normal_": Tensor.normal_,
    "uniform_": Tensor.uniform_,
    "bernoulli_": Tensor.bernoulli_,
    "exponential_": Tensor.exponential_,
}


class _Kernel(NamedTuple):
    """How a kind of draw goes through a tensor."""

    dtype: torch.dtype
    threads: int
    width: int  # elements that a thread fills in a round
    assumed_width: int  # the same as torch takes it to be when it moves the offset on

    @classmethod
    def of(cls, name: str, dtype: torch.dtype, device: torch.device) -> "_Kernel":
        threads = thread_count(device)
        if name == "native_dropout":
            return cls(dtype, threads, width=VECTOR_BYTES // dtype.itemsize, assumed_width=WORDS)
        width = VECTOR_BYTES // max(dtype.itemsize, 4)  # narrower types are drawn as float32
        return cls(dtype, threads, width, assumed_width=width)

    @property
    def round_size(self) -> int:
        """How many elements all threads fill in one round."""
        return self.threads * self.width

    def draw(self, fill: Fill, start: int, count: int, source: torch.Generator, device: torch.device) -> Tensor:
        """Elements `start` to `start + count` of the draw that `source` is about to make."""
        skipped_rounds, head = divmod(start, self.round_size)
        # Long enough that torch launches the same kernel, with as many threads, as for the whole draw
        length = max(self.threads, VECTOR * math.ceil((head + count) / VECTOR))
        with moved_on(source, skipped_rounds * max(self.width, WORDS), device):
            drawn = fill(torch.empty(length, dtype=self.dtype, device=device))
        return drawn[head : head + count]

    def counts_for(self, total: int) -> int:
        """How far torch moves the generator's offset for a draw of `total` elements."""
        return WORDS * math.ceil(total / (self.threads * self.assumed_width))


def thread_count(device: torch.device) -> int:
    """How many threads the GPU holds at once."""
    gpu = torch.cuda.get_device_properties(device)
    blocks_per_processor = gpu.max_threads_per_multi_processor // BLOCK
    return gpu.multi_processor_count * blocks_per_processor * BLOCK


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index]


@contextmanager
def moved_on(source: torch.Generator, counts: int, device: torch.device) -> Iterator[None]:
    """A context in which a device's generator has the state of `source`, `counts` later. It is restored afterwards."""
    seed = source.initial_seed()
    offset = source.get_offset() + counts
    generator = generator_of(device)
    state = generator.get_state()
    generator.manual_seed(seed).set_offset(offset)
    try:
        yield
    finally:
        generator.set_state(state)


@contextmanager
def probing(device: torch.device) -> Iterator[None]:
    """A context for a probe, which neither the generator nor the user's modes should notice."""
    generator_restored = moved_on(generator_of(device), 0, device)
    with _disable_current_modes(), torch.no_grad(), torch.autocast("cuda", enabled=False), generator_restored:
        yield


def draw(name: str, fill: Fill, x: Sharded, dtype: torch.dtype) -> Sharded | None:
    """What the kernel `name` would draw for a tensor like `x` of this dtype. None if the draw must be made whole."""
    partition = x.partition
    mesh = partition.mesh
    order = _dense_order(x)
    if name not in _PROBES or x.device.type != "cuda" or order is None or not dtype.is_floating_point:
        return None
    mesh.sync.check_unsealed()  # a compiled segment would not move the generator
    kernel = _Kernel.of(name, dtype, x.device)
    total = x.shape.numel()
    if not _is_one_full_launch(name, kernel, total):
        return None
    if not all(_probe_agrees(mesh, name, dtype, x.device, shard.device) for shard in x.local_shards):
        return None

    source = generator_of(x.device)
    outermost = next(dim for dim in order if x.shape[dim] != 1)

    def draw_slice(start: int, length: int, device: torch.device) -> Tensor:
        """`whole_draw.narrow(outermost, start, length)`, which is one stretch of memory."""
        shape = list(x.shape)
        shape[outermost] = length
        stride = total // x.shape[outermost]
        drawn = kernel.draw(fill, start * stride, length * stride, source, device)
        return drawn.as_strided(shape, strides.dense(shape, order))

    if outermost != x.shard_dim:
        shards = _draw_in_pieces(draw_slice, x, outermost, ROUNDS_IN_PIECE * kernel.round_size)
    elif partition.in_order:
        shards = []
        for start, extent, shard in zip(partition.starts, partition.local_extents, x.local_shards, strict=True):
            shards.append(draw_slice(start, extent, shard.device).clone())  # the clone frees the rest of the round
    else:
        return None
    source.set_offset(source.get_offset() + kernel.counts_for(total))  # as the whole draw would have
    return from_local(shards, x.shard_dim, partition, order)


def _is_one_full_launch(name: str, kernel: _Kernel, total: int) -> bool:
    """Whether torch draws `total` elements as `kernel` describes: in one launch, with all of the GPU's threads."""
    if total < kernel.threads:
        return False
    if name == "native_dropout":
        return total < LARGEST_KERNEL and total % VECTOR == 0
    return total * kernel.dtype.itemsize < LARGEST_KERNEL


def _draw_in_pieces(
    draw_slice: Callable[[int, int, torch.device], Tensor], x: Sharded, outermost: int, piece_size: int
) -> list[Tensor]:
    """The local shards of a draw in which another dimension, such as time, comes before the batch in memory.

    Every round then has some of each shard's rows, so all must be drawn. But only about `piece_size` elements of the
    whole are held at once.
    """
    end = x.shape[outermost]
    length = max(1, piece_size * end // x.shape.numel())
    pieces = []
    for start in range(0, end, length):
        drawn = draw_slice(start, min(length, end - start), x.device)
        pieces.append([rows.clone() for rows in x.partition.local_slices(drawn, x.shard_dim)])
    return [torch.cat(pieces_of_shard, outermost) for pieces_of_shard in zip(*pieces, strict=True)]


def _dense_order(x: Sharded) -> list[int] | None:
    """The order of the dimensions in memory, or None if the whole has gaps or repeats."""
    actual = x.strides or strides.dense(x.shape, range(x.ndim))
    order = strides.order_of(actual)
    dense = strides.dense(x.shape, order)
    if any(actual[dim] != dense[dim] for dim in order if x.shape[dim] != 1):
        return None
    return order


def _probe_agrees(mesh: Mesh, name: str, dtype: torch.dtype, home: torch.device, device: torch.device) -> bool:
    """Whether `device` can make a part of the draw that `home` would make. The ranks need not agree on that."""
    verdicts = mesh.batch.model.verdicts
    key = (name, dtype, home, device)
    if key not in verdicts:
        kernel = _Kernel.of(name, dtype, home)
        start = 5 * kernel.round_size // 2 + 3  # inside the third round
        total = 4 * kernel.round_size + VECTOR
        with probing(home):
            source = generator_of(home)
            expected_offset = source.get_offset() + kernel.counts_for(total)
            part = kernel.draw(_PROBES[name], start, total - start, source, device)
            whole = _PROBES[name](torch.empty(total, dtype=dtype, device=home))
            verdicts[key] = source.get_offset() == expected_offset and torch.equal(part.to(home), whole[start:])
    return verdicts[key]
