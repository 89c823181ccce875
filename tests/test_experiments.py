"""Every experiment in configs/experiment/ is checked across layouts, so a new one needs no new test."""

import pytest
from experiments import EXPERIMENTS, made_small
from harness import metrics, train, verify


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "denoiser")) for name in EXPERIMENTS]
)
def test_one_device_dp_and_ddp_give_the_same_weights_and_metrics(name, tmp_path):
    job = verify(f"experiment={name}", *made_small(name, tmp_path)).wait(800)
    assert job.status == 0, job.output
    assert all(column in job.output for column in ("dp on 2", "dp on 3", "ddp on 2", "ddp on 3", "val/"))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name != "faster_rcnn"])  # the small one's code
def test_no_experiment_runs_a_declared_function_whole(name, precision, tmp_path):
    short = [f"++trainer.limit_{stage}_batches=2" for stage in ("train", "val", "test")]
    short += ["trainer.max_epochs=1", "++trainer.val_check_interval=1", *made_small(name, tmp_path / "encoder")]
    options = (
        "strict=true",
        "strategy=dp",
        "trainer.gpus=2",
        f"trainer.precision={precision}",
        f"output_dir={tmp_path}/run",
    )
    job = train(f"experiment={name}", *options, *short).succeeds()
    assert "per_shard cannot" not in job.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key", "least", "most"),
    [
        ("classifier", "test/accuracy", 0.975, 1),
        ("denoiser", "test/psnr", 25, 40),
        ("vae", "test/loss", 80, 106),
    ],
)
def test_the_default_settings_reach_their_target_on_mnist(name, key, least, most, real_data, tmp_path):
    options = ("data=mnist", f"data.root={real_data}/mnist", "strategy=dp", "trainer.gpus=2", f"output_dir={tmp_path}")
    job = train(f"experiment={name}", *options).wait(800)
    assert job.status == 0, job.output
    assert least <= metrics(tmp_path)[key] <= most
    assert metrics(tmp_path)["test/samples"] == 10_000
