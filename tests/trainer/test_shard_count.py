"""`data.shards` means the same to the strategies, a resumed run and an evaluation."""

from types import SimpleNamespace

import numpy as np
import pytest

from lockstep import UsageError
from lockstep.trainer import shard_count


@pytest.mark.parametrize(("shards", "count"), [(None, 4), ("auto", 4), (6, 6), (np.int64(6), 6), (2, 4)])
def test_there_is_a_shard_for_each_device_unless_more_are_pinned(shards, count):
    assert shard_count.resolve(shards, 4, deterministic=False) == count


def test_a_deterministic_run_refuses_more_devices_than_pinned_shards():
    assert shard_count.resolve(4, 4, deterministic=True) == 4
    with pytest.raises(UsageError, match="4 devices need 4 shards, but the number is pinned at 2"):
        shard_count.resolve(2, 4, deterministic=True)


def test_the_strategys_setting_comes_before_the_data_modules():
    datamodule = SimpleNamespace(shards=3)
    assert shard_count.requested("auto", datamodule) == "auto"
    assert shard_count.requested(None, datamodule) == 3
    assert shard_count.requested(None, None) is None


@pytest.mark.parametrize(("deterministic", "sync_batchnorm"), [(True, True), (False, False)])
@pytest.mark.parametrize(
    ("shards", "devices", "wanted"), [(None, 2, None), ("auto", 2, "auto"), (None, 1, 2), (3, 2, 2)]
)
def test_a_resumed_run_keeps_a_count_that_its_results_depend_on(shards, devices, wanted, deterministic, sync_batchnorm):
    options = {"earlier": 2, "deterministic": deterministic, "sync_batchnorm": sync_batchnorm}
    assert shard_count.for_resumed_run(shards, devices, **options) == wanted


def test_any_other_resumed_run_follows_its_setting():
    assert shard_count.for_resumed_run(None, 1, earlier=2, deterministic=False, sync_batchnorm=True) is None


@pytest.mark.parametrize(("shards", "wanted"), [(None, 4), ("auto", "auto"), (2, 4), (6, 6)])
def test_an_evaluation_may_use_more_devices_than_were_pinned(shards, wanted):
    assert shard_count.for_evaluation(shards, 4) == wanted
