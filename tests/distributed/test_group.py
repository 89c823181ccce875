import tracemalloc
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from harness import assert_same, on

from lockstep.distributed import group, pickling
from lockstep.sharding.communication.transport import GatherSpec, all_gather
from lockstep.sharding.mesh import Mesh

DTYPES = [torch.float64, torch.bfloat16, torch.int16, torch.uint16, torch.uint64, torch.bool, torch.complex64]
SIZES = [5, 0, 2]
ORDER_BYTES = 2_000_000


def values(rank, dtype, size):
    """Any bits at all, so also NaNs with payloads."""
    generator = torch.Generator().manual_seed(rank)
    bits = torch.randint(2 if dtype == torch.bool else 256, (8 * dtype.itemsize,), generator=generator)
    return bits.to(torch.uint8).view(dtype)[:size]


def bits(tensors):
    return [tensor.view(torch.uint8).tolist() for tensor in tensors]


def cost(ranks, action):
    before = ranks.traffic.copy()
    action()
    return ranks.traffic - before


@pytest.fixture(scope="module")
def results():
    def run(_make_trainer):
        ranks, found = group.current, SimpleNamespace()
        with torch.inference_mode():
            mesh = Mesh(3, [torch.device("cpu")], ranks)
            own = [values(ranks.rank, dtype, SIZES[ranks.rank]) for dtype in DTYPES]
            gathered = all_gather([GatherSpec([each], 0, mesh.partition(tuple(SIZES))) for each in own])
            found.gathered = [(whole.dtype, bits(whole.split(SIZES))) for whole in gathered]
            found.nothing = all_gather([GatherSpec([torch.ones(0)], 0, mesh.even(0))])
        shared = [values(ranks.rank, dtype, 4) for dtype in DTYPES]
        picture = torch.full((2, 3, 2, 2), ranks.rank + 1.0).cumsum(1).to(memory_format=torch.channels_last)
        ranks.broadcast_tensors([*shared, picture.requires_grad_(), torch.ones(0, dtype=torch.int8)])
        found.shared, found.picture = bits(shared), picture.detach()
        found.texts = [
            ranks.all_gather_object("texts", "abc"[ranks.rank] * (length * ranks.rank)) for length in range(300, 800)
        ]
        order = bytes(ORDER_BYTES)
        tracemalloc.start()
        found.broadcast = cost(ranks, lambda: setattr(found, "right", ranks.broadcast("order", order, 1) == order))
        found.peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        found.afterwards = cost(ranks, lambda: ranks.barrier("nothing"))
        return found

    return on("ddp3", run)


def test_tensors_of_any_dtype_and_length_are_gathered_bit_for_bit(results):
    expected = [(dtype, bits(values(rank, dtype, size) for rank, size in enumerate(SIZES))) for dtype in DTYPES]
    for found in results:
        assert found.gathered == expected
        assert_same(found.nothing, [torch.ones(0)])


def test_tensors_of_any_dtype_and_memory_format_are_shared(results):
    for found in results:
        assert found.shared == bits(values(0, dtype, 4) for dtype in DTYPES)
        assert_same(found.picture, torch.ones(2, 3, 2, 2).cumsum(1), 0)


def test_messages_arrive_whole_on_both_sides_of_a_frames_size(results):
    for found in results:
        assert found.texts == [["", "b" * length, "c" * 2 * length] for length in range(300, 800)]


def test_a_broadcast_is_held_once_and_not_once_per_rank(results):
    for found in results:
        assert found.right
        assert found.broadcast["bytes"] < 1.01 * ORDER_BYTES
        assert found.peak < 2.2 * ORDER_BYTES  # the pickle, and the value made from it


def test_long_messages_do_not_make_later_ones_dear(results):
    assert results[0].afterwards["bytes"] == 3 * (8 + group.FRAME)


def test_a_rank_whose_gpu_is_inside_a_collective_counts_as_waiting(monkeypatch):
    """With a stand-in for the stream, whose events are done up to `reached`."""
    stream = SimpleNamespace(recorded=0, reached=0)

    def record_event():
        stream.recorded = number = stream.recorded + 1
        return SimpleNamespace(query=lambda: number <= stream.reached)

    stream.record_event = record_event
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _device: stream)
    ranks, seen = group.Group(), []
    for _ in range(2):
        with ranks.awaiting(torch.device("cuda", 0)):
            pass
    for stream.reached in range(5):
        seen.append(ranks.waiting)
    assert seen == [False, True, False, True, False]


def test_objects_keep_a_class_that_cannot_be_imported():
    @dataclass
    class Base:
        rows: int

    class Derived(Base):
        pass

    sent = [Derived(2), namedtuple("Pair", "a b")(1, 2), namedtuple("Pair", "b a")(1, 2), type(None)]
    received = pickling.loads(pickling.dumps(sent))
    assert received == sent
    assert list(map(type, received)) == list(map(type, sent))
