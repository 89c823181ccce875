"""The shards of a run, where they are, and which rows each of them owns.

A shard has two numbers: its `shard_id` among all shards, and its `local_index` among those of this process.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, cycle, groupby, pairwise
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lockstep.sharding.batch_state import BatchState
from lockstep.sharding.communication.sync import Peers, SyncCheck

if TYPE_CHECKING:
    from lockstep.sharding.plan_cache import Entry

CACHED_TABLES = 64  # see `Partition.table`


def even(length: int, count: int) -> tuple[int, ...]:
    """`count` lengths that add up to `length`. The first ones get the extra rows: `even(7, 3)` is (3, 2, 2)."""
    size = length // count  # not `divmod`, since the length may be a symbol
    extra = length % count
    return tuple(size + (index < extra) for index in range(count))


class Mesh:
    """The shards of a run, and the devices of those that this process holds. It never changes.

    What does change is in the two objects that it leads to: `batch` and `sync`.

    devices: this process's, over which its shards are spread evenly.
    peers: the other ranks, or None in a run of one process.
    ordered: add the shards' terms in their order, so that the bits do not depend on who holds them.
    strict, rehearse: the strategy's options for `per_shard`.
    """

    def __init__(
        self,
        shard_count: int,
        devices: Sequence[torch.device],
        peers: Peers | None = None,
        *,
        ordered: bool = False,
        strict: bool = False,
        rehearse: bool = True,
    ) -> None:
        self.shard_count = shard_count
        self.peers = peers
        self.ordered = ordered
        self.strict = strict
        self.rehearse = rehearse

        world_size = peers.size if peers else 1
        rank = peers.rank if peers else 0
        edges = accumulate(even(shard_count, world_size), initial=0)
        self.ids_by_rank = [range(start, stop) for start, stop in pairwise(edges)]
        self.local_ids = self.ids_by_rank[rank]

        self.device = devices[0]  # of replicated tensors
        self.devices: list[torch.device] = []  # of each local shard
        for device, count in zip(devices, even(len(self.local_ids), len(devices)), strict=True):
            self.devices += [device] * count
        self.spans_devices = len(set(self.devices)) > 1

        self.plans: dict[tuple[object, ...], Entry] = {}  # see plan_cache.py
        self.tables = lru_cache(CACHED_TABLES)(_make_table)
        self._partitions: WeakValueDictionary[tuple[int, ...], Partition] = WeakValueDictionary()
        self.batch = BatchState()
        self.sync = SyncCheck(peers, self.device)

    def partition(self, runs: tuple[int, ...]) -> "Partition":
        """The partition with these runs. Equal partitions are one object, so they are quick to compare and to hash."""
        if self.sync.is_sealed:  # the runs may be symbols, which cannot be hashed
            return Partition(self, runs)
        partition = self._partitions.get(runs)
        if partition is None:
            partition = Partition(self, runs)
            self._partitions[runs] = partition
        return partition

    def even(self, length: int) -> "Partition":
        """The partition of a batch: one run for each shard, of lengths as equal as they can be."""
        return self.partition(even(length, self.shard_count))

    def owned_by(self, owners: Sequence[int]) -> "Partition":
        """The partition in which row `i` belongs to shard `owners[i]`."""
        return self.in_runs((owner, len(list(rows))) for owner, rows in groupby(owners))

    def held_by(self, owner: int, length: int) -> "Partition":
        """The partition in which one shard has all rows."""
        return self.in_runs([(owner, length)])

    def merged(self, runs: Sequence[int]) -> "Partition":
        """The partition with these runs, in its shortest form: (2, 0, 3, 4) on two shards becomes (5, 4)."""
        return self.in_runs(zip(cycle(range(self.shard_count)), runs))

    def in_runs(self, stretches: Iterable[tuple[int, int]]) -> "Partition":
        """The shortest partition for stretches of rows, each given as (owner, length)."""
        runs: list[int] = []
        for owner, length in stretches:
            if not length:
                continue
            last_owner = (len(runs) - 1) % self.shard_count
            if runs and owner == last_owner:
                runs[-1] += length
            else:
                skipped_shards = (owner - len(runs)) % self.shard_count
                runs += [0] * skipped_shards
                runs.append(length)
        # Every shard has the same number of runs, and at least one.
        missing = -len(runs) % self.shard_count if runs else self.shard_count
        runs += [0] * missing
        return self.partition(tuple(runs))

    def devices_for(self, device: torch.device) -> list[torch.device]:
        """Where the local shards of a tensor on this device lie. Those of a CPU tensor stay on the CPU."""
        if device == self.device:
            return self.devices
        return [device] * len(self.local_ids)


class Partition:
    """Which shard owns each row of a dimension: run `i` has `runs[i]` rows, and belongs to shard `i % shard_count`.

    On two shards, A and B:

        a batch `x` of 5 samples    (3, 2)          A A A B B
        torch.cat([x, x])           (3, 2, 3, 2)    A A A B B A A A B B

    A time-first reshape likewise has a run for each shard and time. Get a partition from the methods of `Mesh`.
    """

    def __init__(self, mesh: Mesh, runs: tuple[int, ...]) -> None:
        self.mesh = mesh
        self.runs = runs
        self.length = sum(runs)
        # How many rows each shard has, and each local one
        self.extents = [sum(runs[shard_id :: mesh.shard_count]) for shard_id in range(mesh.shard_count)]
        self.local_extents = [self.extents[shard_id] for shard_id in mesh.local_ids]
        self.min_extent = min(self.extents)
        self.in_order = len(runs) == mesh.shard_count  # the shards, end to end, are the whole

    @cached_property
    def owner(self) -> int | None:
        """The shard that has all rows, if one does. See Note [Rows that one shard owns]."""
        holders = [shard_id for shard_id, extent in enumerate(self.extents) if extent]
        return holders[0] if len(holders) == 1 else None

    @cached_property
    def owners(self) -> list[int]:
        """The shard of each row."""
        owners = []
        for index, run in enumerate(self.runs):
            owners += [index % self.mesh.shard_count] * run
        return owners

    @cached_property
    def starts(self) -> list[int]:
        """Where each local shard begins, if all shards are laid end to end."""
        return [sum(self.extents[:shard_id]) for shard_id in self.mesh.local_ids]

    def locate(self, row: int) -> tuple[int, int]:
        """A row's shard, and its index among the rows of that shard."""
        ends = list(accumulate(self.runs))
        run = bisect_right(ends, row)
        owner = run % self.mesh.shard_count
        owned_up_to_end_of_run = sum(self.runs[owner : run + 1 : self.mesh.shard_count])
        return owner, owned_up_to_end_of_run - (ends[run] - row)

    def table(self, make: Callable[["Partition"], Tensor], device: torch.device) -> Tensor:
        """`make(self)` on a device. The latest tables are cached, since a copy to a GPU makes the host wait."""
        if self.mesh.sync.is_sealed:  # a fake tensor must not be cached
            return _make_table(make, self, device)
        return self.mesh.tables(make, self, device)

    def positions(self) -> Tensor:
        """For each row of the shards, end to end, its position in the whole."""
        runs = torch.tensor(self.runs, device="cpu")
        owner_of_run = torch.arange(len(runs), device="cpu") % self.mesh.shard_count
        owner_of_row = owner_of_run.repeat_interleave(runs, output_size=self.length)
        return owner_of_row.argsort(stable=True)

    def local_positions(self, device: torch.device, local_index: int) -> Tensor:
        """For each row of one local shard, its position in the whole."""
        positions = self.table(Partition.positions, device)
        return positions.narrow(0, self.starts[local_index], self.local_extents[local_index])

    def local_slice(self, whole: Tensor, dim: int, at: int) -> Tensor:
        """The rows of a replicated tensor that belong to local shard `at`, as a view where that is possible."""
        if self.in_order:
            return whole.narrow(dim, self.starts[at], self.local_extents[at])
        return whole.index_select(dim, self.local_positions(whole.device, at))

    def local_slices(self, whole: Tensor, dim: int) -> list[Tensor]:
        """The same for all local shards, each on its device."""
        shards = [self.local_slice(whole, dim, local_index) for local_index in range(len(self.local_extents))]
        if self.mesh.spans_devices:
            return list(map(Tensor.to, shards, self.mesh.devices_for(whole.device)))
        return shards


def _make_table(make: Callable[[Partition], Tensor], partition: Partition, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it is cached, and may be used in training later
        return make(partition).to(device)
