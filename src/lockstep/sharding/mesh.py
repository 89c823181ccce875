"""The shards of a run, where they are, and which rows each of them owns."""

from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

from lockstep.sharding.batch_state import BatchState
from lockstep.sharding.sync import Peers, SyncCheck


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

        self.partition = lru_cache(4096)(partial(Partition, self))  # so that equal ones are mostly the same object
        self.batch = BatchState()
        self.sync = SyncCheck(peers, self.device)

    def even(self, length: int) -> "Partition":
        return self.partition(even(length, self.shard_count))

    def owned_by(self, owners: Sequence[int]) -> "Partition":
        """The partition whose rows belong to these shards."""
        runs: list[int] = []
        for owner, rows in groupby(owners):
            runs += [0] * ((owner - len(runs)) % self.shard_count)
            runs.append(len(list(rows)))
        runs += [0] * (-len(runs) % self.shard_count)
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
        self.plans: dict[tuple, object] = {}  # how views and reshapes run on tensors with this partition
        self._positions: dict[torch.device, Tensor] = {}

    def positions(self, device: torch.device) -> Tensor:
        """For each row of the shards, end to end, its position in the whole."""
        known = {} if self.mesh.sync.is_sealed else self._positions  # a fake tensor must not be kept
        if device not in known:
            with torch.inference_mode(False):
                runs = torch.tensor(self.runs, device="cpu")
                shard_ids = torch.arange(len(runs), device="cpu") % self.mesh.shard_count
                owners = shard_ids.repeat_interleave(runs, output_size=self.length)
                known[device] = owners.argsort(stable=True).to(device)
        return known[device]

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
        return whole.index_select(dim, self.positions(whole.device).narrow(0, self.starts[at], self.local_extents[at]))

    def local_slices(self, whole: Tensor, dim: int) -> list[Tensor]:
        """The same for all local shards, each on its device."""
        shards = [self.local_slice(whole, dim, at) for at in range(len(self.local_extents))]
        if self.mesh.spans_devices:
            return list(map(Tensor.to, shards, self.mesh.devices_for(whole.device)))
        return shards
