"""Makes a shard's own part of one device's draw on a GPU, by moving the generator's offset.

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

BLOCK = 256  # threads
WORDS = 4  # counts that a thread takes at once
VECTOR_BYTES = 16  # that a thread fills at once
VECTOR = 8  # elements. With a length that is no multiple of this, dropout may take another kernel.
ROUNDS_IN_PIECE = 8  # about 80 MB on an H100
LARGEST_KERNEL = 2**31  # torch splits a larger draw, or indexes it in another way

Fill = Callable[[Tensor], Tensor]  # makes a draw for a blank tensor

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
        if name == "native_dropout":
            return cls(dtype, thread_count(device), VECTOR_BYTES // dtype.itemsize, WORDS)
        width = VECTOR_BYTES // max(dtype.itemsize, 4)
        return cls(dtype, thread_count(device), width, width)

    def draw(self, fill: Fill, start: int, count: int, source: torch.Generator, device: torch.device) -> Tensor:
        """Elements `start` to `start + count` of the draw that `source` is about to make."""
        rounds, head = divmod(start, self.threads * self.width)
        length = max(self.threads, VECTOR * math.ceil((head + count) / VECTOR))  # so that the kernel is the whole's
        with moved_on(source, rounds * max(self.width, WORDS), device):
            return fill(torch.empty(length, dtype=self.dtype, device=device))[head : head + count]

    def counts_for(self, total: int) -> int:
        return WORDS * math.ceil(total / (self.threads * self.assumed_width))


def thread_count(device: torch.device) -> int:
    gpu = torch.cuda.get_device_properties(device)
    return gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // BLOCK * BLOCK)


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index]


@contextmanager
def moved_on(source: torch.Generator, counts: int, device: torch.device) -> Iterator[None]:
    """Meanwhile a device's generator is in the state of `source`, so many counts later. Afterwards it is as it was."""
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
    """For a probe, which neither the generator nor the user's modes should notice."""
    generator_kept = moved_on(generator_of(device), 0, device)
    with _disable_current_modes(), torch.no_grad(), torch.autocast("cuda", enabled=False), generator_kept:
        yield


def draw(name: str, fill: Fill, x: Sharded, dtype: torch.dtype) -> Sharded | None:
    """The draw of the kernel `name`, for a blank of `x`'s form and of this dtype. None if it must be made whole."""
    partition = x.partition
    mesh = partition.mesh
    order = _dense_order(x)
    if name not in _PROBES or x.device.type != "cuda" or order is None or not dtype.is_floating_point:
        return None
    mesh.sync.check_unsealed()  # a compiled segment would not move the generator
    kernel = _Kernel.of(name, dtype, x.device)
    total = x.shape.numel()
    is_dropout = name == "native_dropout"
    size = total if is_dropout else total * dtype.itemsize
    if total < kernel.threads or size >= LARGEST_KERNEL or (is_dropout and total % VECTOR):
        return None
    if not all(_is_reachable(mesh, name, dtype, x.device, shard.device) for shard in x.local_shards):
        return None

    source = generator_of(x.device)
    outermost = next(dim for dim in order if x.shape[dim] != 1)

    def stretch(start: int, length: int, device: torch.device) -> Tensor:
        """That part of the whole draw, along its outermost dimension."""
        shape = list(x.shape)
        shape[outermost] = length
        step = total // x.shape[outermost]
        drawn = kernel.draw(fill, start * step, length * step, source, device)
        return drawn.as_strided(shape, strides.dense(shape, order))

    if outermost != x.shard_dim:
        shards = _by_pieces(stretch, x, outermost, ROUNDS_IN_PIECE * kernel.threads * kernel.width)
    elif partition.in_order:
        places = zip(partition.starts, partition.local_extents, x.local_shards, strict=True)
        shards = [stretch(start, extent, shard.device).clone() for start, extent, shard in places]
    else:
        return None
    source.set_offset(source.get_offset() + kernel.counts_for(total))
    return from_local(shards, x.shard_dim, partition, order)


def _by_pieces(
    stretch: Callable[[int, int, torch.device], Tensor], x: Sharded, outermost: int, elements: int
) -> list[Tensor]:
    """If time comes before the batch in memory, every round has some of a shard's rows. So all must be drawn, but the
    whole need not be held at once."""
    end = x.shape[outermost]
    length = max(1, elements * end // x.shape.numel())
    pieces = []
    for start in range(0, end, length):
        drawn = stretch(start, min(length, end - start), x.device)
        pieces.append([own.clone() for own in x.partition.local_slices(drawn, x.shard_dim)])
    return [torch.cat(of_shard, outermost) for of_shard in zip(*pieces, strict=True)]


def _dense_order(x: Sharded) -> list[int] | None:
    """The dimensions in memory, or None if the whole has gaps or repeats."""
    steps = x.strides or strides.dense(x.shape, range(x.ndim))
    order = strides.order_of(steps)
    dense = strides.dense(x.shape, order)
    return order if all(steps[dim] == dense[dim] for dim in order if x.shape[dim] != 1) else None


def _is_reachable(mesh: Mesh, name: str, dtype: torch.dtype, home: torch.device, device: torch.device) -> bool:
    """Whether `device` can make a part of the draw that `home` would make. The ranks need not agree on that."""
    verdicts = mesh.batch.model.verdicts
    key = (name, dtype, home, device)
    if key not in verdicts:
        kernel = _Kernel.of(name, dtype, home)
        start = 5 * kernel.threads * kernel.width // 2 + 3  # inside the third round
        total = 4 * kernel.threads * kernel.width + VECTOR
        with probing(home):
            source = generator_of(home)
            end = source.get_offset() + kernel.counts_for(total)
            own = kernel.draw(_PROBES[name], start, total - start, source, device)
            whole = _PROBES[name](torch.empty(total, dtype=dtype, device=home))
            verdicts[key] = source.get_offset() == end and torch.equal(own.to(home), whole[start:])
    return verdicts[key]
