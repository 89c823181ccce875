"""What a step costs one rank as the ranks grow, with 8 rows on each. The other ranks are torch's fake process group.

python benchmarks/scale.py [RANKS ...]
"""

import sys
import time
from contextlib import ExitStack

import timm
import torch
import torch.distributed as dist
import transformers as hf
from torch.nn.functional import cross_entropy
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.distributed.fake_pg import FakeStore

from lockstep.sharding import steps
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import from_local
from lockstep.sharding.weights import Weights
from lockstep.tables import table

ROWS, LENGTH, STEPS = 8, 128, 7


class Peers:
    """Rank 0's view of ranks that hold what it holds. `moved` is the size of the collectives' results."""

    rank = moved = 0

    def __init__(self, size):
        self.size = size

    def exchange(self, topic, value=None, where=""):
        return [value] * self.size

    def gather_tensors(self, tensor, sizes):
        self.moved += sum(sizes)
        dist.all_gather(results := [torch.empty_like(tensor) for _ in sizes], tensor)
        return results

    def start_sum(self, tensor):
        self.moved += tensor.nbytes
        return dist.all_reduce(tensor, async_op=True).wait


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    net = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=1000, **sizes))
    ids, mask = torch.randint(1000, (ROWS, LENGTH)), torch.arange(LENGTH) < torch.arange(ROWS)[:, None] * 8 + 64
    return net, (ids, mask.long()), lambda x, mask: net(x, mask, labels=x.masked_fill(mask == 0, -100)).loss


def vit():
    net = timm.create_model("vit_tiny_patch16_224", img_size=96, depth=4, num_classes=10)
    return net, (torch.rand(ROWS, 3, 96, 96), torch.arange(ROWS)), lambda x, y: cross_entropy(net(x), y)


def measure(make, ranks):
    """A step's least time in ms, the peak of the memory that it allocates in MB, and the MB that it exchanges."""
    net, batch, loss = make()
    mesh = Mesh(ranks, [torch.device("cpu")], peers := Peers(ranks))
    mesh.batch.rows, mesh.batch.model.weights = ROWS * ranks, Weights(mesh, net.parameters())

    def step():
        start, peers.moved = time.perf_counter(), 0
        net.zero_grad()
        with steps.stepping(mesh):
            loss(*[from_local([part], 0, mesh.even(mesh.batch.rows)) for part in batch]).backward()
        mesh.batch.model.weights.end_batch()
        return time.perf_counter() - start

    with ExitStack() as undo:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        undo.callback(dist.destroy_process_group)
        undo.enter_context(steps.cutting_at(steps.layers_of(net)))
        seconds = min(step() for _ in range(STEPS))
        net.zero_grad()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            step()
    events = sorted((each.start_ns(), each.nbytes()) for each in profiler.profiler.kineto_results.events())
    peak = torch.tensor([size for _, size in events]).cumsum(0).max().item()
    return 1000 * seconds, peak / 1e6, peers.moved / 1e6


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = [["", "ranks", "ms", "MB of memory", "MB exchanged"]]
    for make in (llama, vit):
        for ranks in map(int, sys.argv[1:] or (2, 16, 256)):
            rows.append([make.__name__, ranks, *(f"{each:.1f}" for each in measure(make, ranks))])
    print(table(rows))
