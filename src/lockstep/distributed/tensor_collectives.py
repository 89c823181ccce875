"""The collectives that move tensors between ranks."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.distributed.connections import Connections
from lockstep.sharding import buckets
from lockstep.sharding.memory import without_repeats

BROADCAST_BUCKET_BYTES = 64 * 2**20
# torch has renamed it, and warns of the old name.
ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
TRANSFER_TAG = 1  # so that `send_and_receive` never takes a message of `all_reduce_in_order`


class TensorCollectives(Connections):
    """The part of `Group` that moves tensors. It does not check that the ranks make the same call: see `announce`.

    Tensors that are only moved travel as bytes, since NCCL lacks int16 and the wider unsigned types. Buffers are made
    outside inference mode, since gloo's own thread may not write to inference tensors.
    """

    def all_reduce_async(self, tensor: Tensor) -> Callable[[], None]:
        """Start an all-reduce of a contiguous tensor, in place. Returns the function that waits for it."""
        with self.sending(tensor.nbytes):
            work = dist.all_reduce(tensor, group=self._process_group_for(tensor), async_op=True)
        device = tensor.device

        def wait() -> None:
            with self.awaiting(device):
                work.wait()

        return wait

    def all_reduce_in_order(self, terms: list[Tensor]) -> Tensor:
        """Return the sum of all ranks' terms, added from the first to the last, so that the rounding is always alike.

        Each rank adds its terms and passes the running sum to the next. The last one broadcasts the result.
        """
        with torch.inference_mode(False):
            total = torch.empty_like(terms[0], memory_format=torch.contiguous_format)
            total_bytes = total.view(-1).view(torch.uint8)
        process_group = self._process_group_for(total)
        last_rank = self.size - 1
        with self.collective(total):
            if self.rank == 0:
                total.copy_(terms[0])
                terms = terms[1:]
            else:
                _point_to_point(dist.irecv, total_bytes, process_group, self.rank - 1)
            for term in terms:
                total.add_(term)
            if self.rank < last_rank:
                _point_to_point(dist.isend, total_bytes, process_group, self.rank + 1)
            dist.broadcast(total_bytes, group=process_group, group_src=last_rank)
        return total

    @torch.no_grad()
    def broadcast_tensors(self, tensors: list[Tensor]) -> None:
        """Overwrite tensors with rank 0's, in a few large broadcasts."""
        if self.size == 1:
            return
        tensors = [without_repeats(tensor) for tensor in tensors]
        for bucket in buckets.plan(tensors, range(len(tensors)), BROADCAST_BUCKET_BYTES):
            device = tensors[bucket.members[0]].device
            with torch.inference_mode(False):
                flat, views = bucket.pack(tensors, device)
            self.broadcast_bytes(flat.view(torch.uint8), 0)
            targets = [tensors[index].detach() for index in views]
            torch._foreach_copy_(targets, list(views.values()))

    def broadcast_bytes(self, message: Tensor, source: int) -> None:
        """Overwrite a contiguous tensor with that of the rank `source`."""
        with self.collective(message):
            dist.broadcast(message, group=self._process_group_for(message), group_src=source)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's tensor, bit for bit, stacked. They must be contiguous, of one shape, and not empty."""
        with torch.inference_mode(False):
            received = tensor.new_empty(self.size, *tensor.shape)
            bytes_by_rank = received.view(self.size, -1).view(torch.uint8)
            own_bytes = tensor.view(-1).view(torch.uint8)
            with self.collective(tensor):
                if tensor.is_cpu:  # gloo works on a list either way
                    dist.all_gather(list(bytes_by_rank), own_bytes, self._cpu_group)
                else:  # with a list, NCCL would launch a copy for each rank
                    ALL_GATHER(bytes_by_rank.view(-1), own_bytes, self.torch_group)
        return received

    def send_and_receive(self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]) -> None:
        """Send and receive contiguous CPU tensors, given as (peer, tensor). Two peers list theirs in the same order."""
        process_group = self._control_group
        if process_group is None:  # a single rank has no peers
            return
        works = []
        for peer, tensor in receives:
            if tensor.numel():
                with self._noticing_lost_peers():
                    works.append(process_group.recv([tensor], peer, TRANSFER_TAG))
        for peer, tensor in sends:
            if tensor.numel():
                with self.sending(tensor.nbytes):
                    works.append(process_group.send([tensor], peer, TRANSFER_TAG))
        with self.awaiting(torch.device("cpu")):
            for work in works:
                work.wait()

    def _process_group_for(self, tensor: Tensor) -> dist.ProcessGroup | None:
        return self._cpu_group if tensor.is_cpu else self.torch_group


def _point_to_point(
    send_or_receive: Callable[..., dist.Work | None], tensor: Tensor, process_group: dist.ProcessGroup | None, peer: int
) -> None:
    """Send or receive a tensor, and wait until that is done."""
    # As a batch of one. For a lone send or receive, NCCL would open a communicator for each pair of ranks.
    operation = dist.P2POp(send_or_receive, tensor, group=process_group, group_peer=peer)
    for work in dist.batch_isend_irecv([operation]):
        work.wait()
