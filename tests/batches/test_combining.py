"""Several training loaders: each one's batch is cut."""

import pytest
import torch
from fitting import Recorder, fitted, plain_loop, unbroken_and_resumed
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
def test_a_batch_with_too_few_rows_of_one_loader_has_fewer_shards(layout):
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


def test_loading_again_gives_the_real_shards_at_their_edges_and_other_rows_in_proportion():
    class Reloading(Recorder):
        def on_train_batch_start(self, *_):
            batch = self.trainer.strategy.executor.batch
            self.real, self.again = batch.shards, batch.load([range(3), range(3, 5), range(5), range(1)])

    loaders = {"a": DataLoader(torch.arange(5), 5), "b": DataLoader(torch.arange(8), 8)}
    model = Reloading()
    on("dp2", lambda make: make(max_epochs=1, limit_val_batches=0).fit(model, loaders))
    assert_same([shard.data for shard in model.again[:2]], [shard.data for shard in model.real])
    assert [shard.data["b"].tolist() for shard in model.again[2:]] == [list(range(8)), [0]]
