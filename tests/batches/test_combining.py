"""Several training loaders: each one's batch is cut."""

import pytest
import torch
from fitting import fitted, plain_loop, unbroken_and_resumed
from harness import assert_same, on
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(30))


def combined(mode, stream=False, **options):
    short = DataLoader(torch.arange(100, 112), 6, **options)
    return CombinedLoader({"long": DataLoader(Stream() if stream else torch.arange(30), 12), "short": short}, mode)


@pytest.mark.parametrize(
    ("layout", "mode", "stream"),
    [
        ("dp3", "min_size", False),
        ("dp2", "max_size", False),
        ("dp3", "max_size_cycle", True),
        ("ddp2", "max_size_cycle", False),
    ],
)
def test_every_mode_trains_as_a_plain_loop_does(layout, mode, stream):
    expected = plain_loop(lambda: (batch for batch, *_ in combined(mode, stream)))
    for result in on(layout, lambda make: fitted(make, combined(mode, stream))):
        assert_same(result, expected)


@pytest.mark.parametrize("layout", ["dp3", "ddp3"])
def test_a_batch_with_fewer_rows_of_one_loader_than_shards_trains_alike(layout):
    def loaders():
        return CombinedLoader({"few": DataLoader(torch.arange(5), 2), "many": DataLoader(torch.arange(18), 6)})

    expected = plain_loop(lambda: (batch for batch, *_ in loaders()))
    for result in on(layout, lambda make: fitted(make, loaders())):
        assert_same(result, expected)


@pytest.mark.parametrize(("stream", "own_generator"), [(False, False), (True, True)])
def test_a_cycled_loader_is_shuffled_anew_for_each_lap_and_resumes_exactly(stream, own_generator, tmp_path):
    def loaders():
        generator = torch.Generator().manual_seed(0) if own_generator else None
        return combined("max_size_cycle", stream, shuffle=True, generator=generator)

    [(unbroken, resumed)] = on("dp2", lambda make: unbroken_and_resumed(make, loaders, tmp_path))
    assert sorted(unbroken[1][:12]) == list(range(100, 112))
    assert unbroken[1][:6] != unbroken[1][12:18]
    assert resumed == [unbroken] * 7
