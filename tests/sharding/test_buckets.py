import torch

from lockstep.sharding import buckets


def test_a_bucket_holds_neighbours_of_one_dtype_until_it_is_full():
    tensors = [torch.zeros(4), torch.zeros(4), torch.zeros(4), torch.zeros(1), torch.zeros(1).double(), torch.zeros(1)]
    assert buckets.assign(tensors, size=32, first_size=16) == [[0], [1, 2], [3], [4], [5]]


def test_packed_tensors_keep_their_values_and_memory_format_and_are_aligned():
    picture = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensors = [torch.randn(3), torch.arange(5), picture, torch.randn(4, 4)[:, ::2], torch.tensor(7)]
    planned = buckets.plan(tensors, range(len(tensors)), size=2**20)
    assert [bucket.members for bucket in planned] == [[0, 2, 3], [1, 4]]
    views = {}
    for bucket in planned:
        views |= bucket.pack(tensors, torch.device("cpu"))[1]
    for index, tensor in enumerate(tensors):
        assert torch.equal(views[index], tensor)
        assert views[index].storage_offset() % buckets.ALIGNMENT == 0
    assert views[2].stride() == picture.stride()
