"""The shards of a run, where they are, and which rows each of them owns."""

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
    from lockstep.sharding.planning import Entry

KEPT_TABLES = 64  # see `Partition.table`


def even(length: int, count: int) -> tuple[int, ...]:
    """`count` lengths that add up to `length`. The first ones get the extra rows."""
    return tuple(length // count + (at < length % count) for at in range(count))


class Mesh:
    """The shards of a run, and the devices of those that this process holds. It never changes.

    What does change is in the two objects that it leads to: `batch` and `sync`.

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

        edges = accumulate(even(shard_count, peers.size if peers else 1), initial=0)
        self.ids_by_rank = [range(start, stop) for start, stop in pairwise(edges)]
        self.local_ids = self.ids_by_rank[peers.rank if peers else 0]
        self.device = devices[0]  # of replicated tensors
        counts = even(len(self.local_ids), len(devices))
        self.devices = [device for device, count in zip(devices, counts, strict=True) for _ in range(count)]
        self.spans_devices = len(set(self.devices)) > 1

        self.plans: dict[tuple, Entry] = {}  # see planning.py
        self.tables = lru_cache(KEPT_TABLES)(_make_table)
        self._partitions: WeakValueDictionary[tuple[int, ...], Partition] = WeakValueDictionary()
        self.batch = BatchState()
        self.sync = SyncCheck(peers, self.device)

    def partition(self, runs: tuple[int, ...]) -> "Partition":
        """Equal partitions are the same object, so they are quick to compare and to hash."""
        if self.sync.is_sealed:  # the runs may be symbols
            return Partition(self, runs)
        partition = self._partitions.get(runs)
        if partition is None:
            partition = self._partitions[runs] = Partition(self, runs)
        return partition

    def even(self, length: int) -> "Partition":
        return self.partition(even(length, self.shard_count))

    def owned_by(self, owners: Sequence[int]) -> "Partition":
        """The partition whose rows belong to these shards."""
        return self.in_runs((owner, len(list(rows))) for owner, rows in groupby(owners))

    def held_by(self, owner: int, length: int) -> "Partition":
        """The partition in which one shard has all rows."""
        return self.in_runs([(owner, length)])

    def merged(self, runs: Sequence[int]) -> "Partition":
        """The partition with these runs, in its shortest form."""
        return self.in_runs(zip(cycle(range(self.shard_count)), runs))

    def in_runs(self, stretches: Iterable[tuple[int, int]]) -> "Partition":
        """From the owner and the length of each stretch in turn."""
        runs: list[int] = []
        for owner, length in stretches:
            if not length:
                continue
            if runs and (len(runs) - 1) % self.shard_count == owner:
                runs[-1] += length
            else:
                runs += [0] * ((owner - len(runs)) % self.shard_count)
                runs.append(length)
        runs += [0] * (-len(runs) % self.shard_count if runs else self.shard_count)
        return self.partition(tuple(runs))

    def devices_for(self, device: torch.device) -> list[torch.device]:
        """Where the local shards of a tensor on this device lie. Those of a CPU tensor stay on the CPU."""
        return self.devices if device == self.device else [device] * len(self.local_ids)


class Partition:
    """Who owns each stretch of a dimension: stretch `i` is `runs[i]` long, and belongs to shard `i % shard_count`.

    A batch has one stretch for each shard. Two batches end to end have two, and a time-first reshape one for each time.
    """

    def __init__(self, mesh: Mesh, runs: tuple[int, ...]) -> None:
        self.mesh = mesh
        self.runs = runs
        self.length = sum(runs)
        self.extents = [sum(runs[shard_id :: mesh.shard_count]) for shard_id in range(mesh.shard_count)]
        self.local_extents = [self.extents[shard_id] for shard_id in mesh.local_ids]
        self.in_order = len(runs) == mesh.shard_count  # the shards, end to end, are the whole
        self.fewest = min(self.extents)

    @cached_property
    def owner(self) -> int | None:
        """The shard that has all rows, if one does. See Note [Rows that one shard owns]."""
        holders = [shard_id for shard_id, extent in enumerate(self.extents) if extent]
        return holders[0] if len(holders) == 1 else None

    def locate(self, row: int) -> tuple[int, int]:
        """A row's shard, and its number among the rows of that shard."""
        ends = list(accumulate(self.runs))
        at = bisect_right(ends, row)
        owner = at % self.mesh.shard_count
        return owner, sum(self.runs[owner : at + 1 : self.mesh.shard_count]) - (ends[at] - row)

    def table(self, make: Callable[["Partition"], Tensor], device: torch.device) -> Tensor:
        """`make(self)` on a device. The latest tables are kept, since a copy to a GPU makes the host wait."""
        if self.mesh.sync.is_sealed:  # a fake tensor must not be kept
            return _make_table(make, self, device)
        return self.mesh.tables(make, self, device)

    def positions(self) -> Tensor:
        """For each row of the shards, end to end, its position in the whole."""
        runs = torch.tensor(self.runs, device="cpu")
        shard_ids = torch.arange(len(runs), device="cpu") % self.mesh.shard_count
        return shard_ids.repeat_interleave(runs, output_size=self.length).argsort(stable=True)

    def local_positions(self, device: torch.device, at: int) -> Tensor:
        """The same for the rows of local shard number `at`."""
        return self.table(Partition.positions, device).narrow(0, self.starts[at], self.local_extents[at])

    @cached_property
    def owners(self) -> list[int]:
        """The shard of each row."""
        return [at % self.mesh.shard_count for at, run in enumerate(self.runs) for _ in range(run)]

    @cached_property
    def starts(self) -> list[int]:
        """Where each local shard begins among all shards."""
        return [sum(self.extents[:shard_id]) for shard_id in self.mesh.local_ids]

    def local_slice(self, whole: Tensor, dim: int, at: int) -> Tensor:
        """The rows of a replicated tensor that belong to local shard number `at`, as a view where that is possible."""
        if self.in_order:
            return whole.narrow(dim, self.starts[at], self.local_extents[at])
        return whole.index_select(dim, self.local_positions(whole.device, at))

    def local_slices(self, whole: Tensor, dim: int) -> list[Tensor]:
        """The same for all local shards, each on its device."""
        shards = [self.local_slice(whole, dim, at) for at in range(len(self.local_extents))]
        if self.mesh.spans_devices:
            return list(map(Tensor.to, shards, self.mesh.devices_for(whole.device)))
        return shards


def _make_table(make: Callable[[Partition], Tensor], partition: Partition, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it outlasts the call
        return make(partition).to(device)
