"""The shards of a run, who owns which rows, and the check that all ranks are at the same place in a step."""

import os
import sys
import sysconfig
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("purelib", "stdlib"))


class Peers(Protocol):
    """The other ranks. `distributed.Group` is the one implementation."""

    rank: int
    size: int

    def exchange(self, topic: str, value: Any = None, where: str = "") -> list[Any]: ...
    def request(self, kind: str, wanted: Any) -> None: ...
    def gather_tensors(self, tensor: Tensor, sizes: Sequence[int]) -> list[Tensor]: ...
    def start_sum(self, tensor: Tensor) -> Callable[[], None]: ...
    def sum_in_order(self, terms: list[Tensor]) -> Tensor: ...


def even(length: int, count: int) -> tuple[int, ...]:
    """`count` lengths that add up to `length`. The first ones get the extra rows."""
    return tuple(length // count + (at < length % count) for at in range(count))


class World:
    """The shards of a run, and the devices of those that this process holds.

    ordered: add the shards' terms in their order, so that the bits do not depend on who holds them.
    """

    def __init__(
        self, shards: int, devices: Sequence[torch.device], peers: Peers | None = None, ordered: bool = False
    ) -> None:
        self.shards, self.peers, self.ordered, self.device = shards, peers, ordered, devices[0]
        counts = even(shards, peers.size if peers else 1)
        self.by_rank = [range(sum(counts[:rank]), sum(counts[: rank + 1])) for rank in range(len(counts))]
        self.mine = self.by_rank[peers.rank if peers else 0]
        held = zip(devices, even(len(self.mine), len(devices)), strict=True)
        self.devices = [device for device, count in held for _ in range(count)]  # one for each of `mine`
        self.copies = len(set(self.devices)) > 1
        self.cut = lru_cache(4096)(lambda runs: Cut(self, runs))

        self.model = torch.nn.Module()  # whose weights `per_shard` spreads
        self.weights: Any = None  # spreads them by buckets; see weights.py
        self.per_shard_norms: set[int] = set()  # ids of the tensors of BatchNorm layers that see one shard at a time
        self.strict, self.rehearse = False, True
        self.verdicts: dict[tuple, bool] = {}  # whether a function of `per_shard` may run on shards

        self.in_step = False
        self.inside = False  # `per_shard` is running a function on one shard
        self.sealed = False  # a segment is being recorded, in which no value may pass between shards
        self.rows = 0  # of the batch
        self.made: list[weakref.ref] = []  # the batch's sharded tensors
        self.held: dict[tuple, Any] = {}  # those that were alive when the step ended; see lifetime.py
        self.lent: list[tuple] = []  # whole copies of which TorchScript has taken views
        self.hooks: list[Any] = []  # on sharded tensors; see hooks.py
        self.call: Any = None  # the function, arguments and options that a rule is working on
        self.origin = self.trail = self.meetings = 0  # see Note [Handshakes]
        self.costs: Any = None  # measures what runs whole; see costs.py

    def even(self, length: int) -> "Cut":
        return self.cut(even(length, self.shards))

    def owned_by(self, owners: Sequence[int]) -> "Cut":
        """The cut whose rows belong to these shards."""
        runs: list[int] = []
        for owner, rows in groupby(owners):
            runs += [0] * ((owner - len(runs)) % self.shards) + [len(list(rows))]
        return self.cut((*runs, *[0] * (-len(runs) % self.shards)))

    def homes(self, device: torch.device) -> list[torch.device]:
        """Where the parts of a tensor on this device lie. Those of a CPU tensor stay on the CPU."""
        return self.devices if device == self.device else [device] * len(self.mine)

    def check_open(self) -> None:
        if self.sealed:
            raise RuntimeError("A move cannot be compiled.")

    def meet(self, value: Any = None, line: str = "") -> list[Any]:
        """Check that all ranks are about to do the same with the same tensor. Returns every rank's `value`.

        Note [Handshakes]: a collective that one rank skips hangs, and two that are swapped mix up their tensors. So
        each is preceded by a comparison of three hashes. `origin` covers the calls, numbers and weights that led to
        the tensor. `trail` covers the order in which collectives were set up for the backward pass. The third is of
        torch's generator.
        """
        self.check_open()
        if self.peers is None:
            return [value]
        self.meetings += 1
        digest = hash((self.origin, self.trail, zlib.crc32(torch.get_rng_state().numpy().data)))
        return self.peers.exchange(f"{digest:x}", value, line or user_line())


class Cut:
    """Who owns each stretch of an axis: stretch `i` is `runs[i]` long, and belongs to shard `i % shards`.

    A batch has one stretch for each shard. Two batches end to end have two, and a time-first reshape one for each time.
    """

    def __init__(self, world: World, runs: tuple[int, ...]) -> None:
        self.world, self.runs, self.length = world, runs, sum(runs)
        self.extents = [sum(runs[shard :: world.shards]) for shard in range(world.shards)]
        self.own = [self.extents[shard] for shard in world.mine]
        self.in_order = len(runs) == world.shards  # the parts, end to end, are the whole
        self.fewest = min(self.extents)
        self._positions: dict[torch.device, Tensor] = {}

    def positions(self, device: torch.device) -> Tensor:
        """For each row of the parts, end to end, its position in the whole."""
        known = {} if self.world.sealed else self._positions  # a fake tensor must not be kept
        if device not in known:
            with torch.inference_mode(False):
                runs = torch.tensor(self.runs, device="cpu")
                shards = torch.arange(len(runs), device="cpu") % self.world.shards
                known[device] = shards.repeat_interleave(runs, output_size=self.length).argsort(stable=True).to(device)
        return known[device]

    @cached_property
    def owners(self) -> list[int]:
        """The shard of each row."""
        return [at % self.world.shards for at, run in enumerate(self.runs) for _ in range(run)]

    @cached_property
    def starts(self) -> list[int]:
        """Where each of this process's parts begins among all parts."""
        return [sum(self.extents[:shard]) for shard in self.world.mine]

    def take(self, whole: Tensor, axis: int) -> list[Tensor]:
        """This process's parts of an ordinary tensor, as views where that is possible."""
        stretches = zip(self.starts, self.own, strict=True)
        if self.in_order:
            parts = [whole.narrow(axis, *each) for each in stretches]
        else:
            parts = [whole.index_select(axis, self.positions(whole.device).narrow(0, *each)) for each in stretches]
        return list(map(Tensor.to, parts, self.world.homes(whole.device))) if self.world.copies else parts


@dataclass
class Samples:
    """Whose rows the running code works on. `lockstep.randn_like` gives each its own noise."""

    indices: list[int]
    seed: int
    draws: int = 0  # calls of `randn_like` so far


current: World | None = None  # while a step runs on a batch that is cut
samples: Samples | None = None  # while any step runs


def user_line() -> str:
    """The innermost line of the user's own code, or else of the library that called torch."""
    frame: Any = sys._getframe(1)
    library = ""
    while frame is not None and frame.f_code.co_name != "call_step":
        file = frame.f_code.co_filename
        if not file.startswith((_OURS, _TORCH, "<frozen", "<eval_with_key")):
            if not file.startswith(_INSTALLED):
                return f"{file}:{frame.f_lineno}"
            library = library or f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return library or "the step"


def call_step(function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Marks where a step begins on the stack, so that `user_line` does not blame the script that started the run."""
    return function(*args, **kwargs)
