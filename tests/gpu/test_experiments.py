"""Every experiment in configs/experiment/ takes a few steps under each strategy, and is compared with one GPU."""

import pytest
import torch
from experiments import EXPERIMENTS, made_small
from harness import VISIBLE, assert_same, checkpoint, metrics, train

pytestmark = pytest.mark.gpu(count=2)
FEW_STEPS = (
    *("trainer.max_epochs=1", "++trainer.limit_train_batches=2", "++trainer.val_check_interval=2"),
    *("++trainer.limit_val_batches=1", "++trainer.limit_test_batches=1", "++trainer.num_sanity_val_steps=0"),
    *("data.batch_size=3", "data.num_workers=0", "callbacks=[checkpoints]"),
)
# A simulated GPU is slow, above all with many weights.
POOL = "{_target_:torchvision.ops.MultiScaleRoIAlign,featmap_names:['0'],output_size:1,sampling_ratio:2}"
DETECTOR = (
    "model.backbone=resnet18",
    f"+model.options.box_roi_pool={POOL}",
    "optimizer.momentum=0",
    "data.batch_size=2",
)
SMALLER = {"faster_rcnn": DETECTOR, "faster_rcnn_small": DETECTOR, "language_model": ("callbacks.sample.size=3",)}


def runs(name, folder, *options, strategies=("dp", "ddp", "fsdp")):
    """The weights and the metrics of one GPU, and then of two under each strategy."""
    small = (*made_small(name, folder / "encoder"), *SMALLER.get(name, ()))
    for strategy, gpus in (("single", 1), *((each, 2) for each in strategies)):
        layout = (f"strategy={strategy}", f"trainer.gpus={gpus}", f"output_dir={folder}/{strategy}")
        job = train(f"experiment={name}", *FEW_STEPS, *small, *options, *layout, **VISIBLE).succeeds()
        assert f"on {gpus} GPU" in job.output
        assert "per_shard cannot" not in job.output or strategy == "fsdp", job.output
        yield checkpoint(folder / strategy)["state_dict"], metrics(folder / strategy)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_strategy_gives_one_gpus_weights_and_metrics(name, tmp_path):
    (weights, values), *others = runs(name, tmp_path, "trainer.precision=64-true")
    for its_weights, its_values in others:
        assert_same(its_weights, weights)
        assert its_values == pytest.approx(values, rel=1e-6, abs=1e-9, nan_ok=True)


@pytest.mark.parametrize(("name", "precision"), [("contrastive", "bf16-mixed"), ("language_model", "16-mixed")])
def test_in_mixed_precision_the_weights_move_as_on_one_gpu(name, precision, tmp_path):
    """Halves round differently in sums of other lengths. The measure is how far they are from float32 on one GPU."""
    options = ("optimizer=sgd", "scheduler=none", "data.batch_size=8")
    (weights, _), *others = runs(name, tmp_path, *options, f"trainer.precision={precision}")
    [(exact, _)] = runs(name, tmp_path / "exact", *options, "trainer.precision=32-true", strategies=())

    def distance(state):
        return torch.cat([(state[key] - weights[key]).flatten().double() for key in weights]).norm()

    assert all(distance(each) < distance(exact) for each, _ in others)
