"""Whole runs on GPUs, against a plain loop and against one GPU."""

import pytest
import pytorch_lightning as pl
import torch
from harness import CPU, QUIET, VISIBLE, assert_same, checkpoint, evaluate, metrics, on, train
from oracle import Net, fit, plain_loop
from subjects import TOY, Lines, Toy

import lockstep
from lockstep_examples.models.denoiser import Denoiser

pytestmark = pytest.mark.gpu
needs_two = pytest.mark.gpu(count=2)
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "16-mixed"])
def test_one_gpu_is_a_plain_loop(precision):
    assert_same(on("dp1", fit(precision, 2), (GPU,))[0], plain_loop(precision, 2, device="cuda"), 0)


@pytest.mark.parametrize("devices", [(GPU, GPU), (GPU, CPU, GPU)], ids=["one GPU", "copies"])
def test_dp_with_a_gpu_matches_a_plain_loop(devices):
    """The CPU stands in for a second GPU: weights, batches and gradients really change device."""
    assert_same(on("dp2", fit("64-true", 2), devices)[0], plain_loop("64-true", 2), 1e-12)


def test_dp_across_devices_merges_buffers_metrics_and_lists():
    def run(make_trainer):
        torch.manual_seed(0)
        model = Toy(dropout=0.0)
        trainer = make_trainer(shards=4)
        trainer.fit(model, Lines(batch_size=10))
        return model.state_dict(), dict(trainer.callback_metrics), trainer.predict(model, Lines(batch_size=5))

    assert_same(on("dp2", run, (GPU, CPU)), on("dp1", run))


def test_psnr_with_list_states_works_across_devices():
    loader = torch.utils.data.DataLoader(lockstep.TensorRows(torch.rand(23, 1, 28, 28)), 7)

    def run(make_trainer):
        torch.manual_seed(0)
        return make_trainer().validate(Denoiser(), loader, verbose=False)

    assert_same(on("dp2", run, (GPU, CPU)), on("dp1", run))


def test_ddp_on_gpu_tensors_matches_a_plain_loop():
    """Two ranks share the GPU over gloo, which NCCL would refuse."""

    def run(_make_trainer):
        def on_gpu(**options):
            return pl.Trainer(strategy=lockstep.DDPStrategy(parallel_devices=[GPU, GPU]), **QUIET, **options)

        return fit("64-true", 2)(on_gpu)

    for weights in on("ddp2", run, **VISIBLE):
        assert_same(weights, plain_loop("64-true", 2), 1e-12)


@pytest.mark.parametrize(("fused", "waits"), [(False, 1), (True, 0)])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_step_waits_for_the_gpu_once_at_most_however_much_it_logs(shards, fused, waits, recwarn):
    class Chatty(Net):
        def training_step(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("warn" if batch_idx == 4 else "default")
            loss = self.loss(*batch)
            self.log_dict({f"value {at}": loss + at for at in range(20)}, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), fused=fused)

    loader = torch.utils.data.DataLoader(lockstep.TensorRows(torch.rand(48, 4), torch.rand(48, 1)), 8)
    on("dp1", lambda make: make(shards=shards, max_epochs=1, limit_val_batches=0).fit(Chatty(), loader), (GPU,))
    assert sum("called a synchronizing CUDA operation" in str(each.message) for each in recwarn) == waits


def test_a_deterministic_run_resumes_bit_for_bit_on_a_gpu(tmp_path):
    options = (*TOY, "trainer.gpus=1", "trainer.precision=32-true", "trainer.deterministic=true", "data.num_workers=1")
    train(*options, f"output_dir={tmp_path}/whole", **VISIBLE).succeeds()
    broken = (*options, f"output_dir={tmp_path}/broken", "resume=true")
    assert train(*broken, FAULT="SIGTERM train 5 *", **VISIBLE).wait().status == 143
    assert "single on 1 GPU" in train(*broken, **VISIBLE).succeeds().output
    assert_same(checkpoint(tmp_path / "broken")["state_dict"], checkpoint(tmp_path / "whole")["state_dict"], 0)
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "whole")


@pytest.mark.parametrize(("experiment", "precision"), [("vae", "32-true"), ("regression", "16-mixed")])
def test_an_experiment_trains_on_a_gpu_and_evaluates_alike_on_the_cpu(experiment, precision, tmp_path):
    options = (f"experiment={experiment}", f"trainer.precision={precision}", "++trainer.limit_train_batches=3")
    options += ("trainer.max_epochs=1",)
    train(*options, "trainer.gradient_clip_val=1", f"output_dir={tmp_path}/run", **VISIBLE).succeeds()
    evaluate(f"ckpt_path={tmp_path}/run/checkpoints/best.ckpt", f"output_dir={tmp_path}/cpu").succeeds()
    assert metrics(tmp_path / "cpu") == pytest.approx(metrics(tmp_path / "run"), rel=1e-2, abs=1e-3)


@pytest.mark.gpu(count=2, simulated=True)
def test_a_rank_that_waits_for_a_stuck_gpu_ends_the_run_with_its_line(tmp_path):
    options = ("strategy=ddp", "trainer.gpus=2", "timeout=4", f"output_dir={tmp_path}")
    job = train(*TOY, *options, FAULT="stuck-gpu train 2 1", **VISIBLE).wait(90).leaves_nothing()
    assert job.status == 1
    assert "Rank 1 is behind" in job.output and "in training_step" in job.output, job.output


def test_more_gpus_than_there_are_is_refused():
    train("trainer.gpus=99", **VISIBLE).refuses("trainer.gpus=99", "visible")


@needs_two
def test_the_readmes_command_gives_one_gpus_weights(tmp_path):
    short = ("trainer.max_epochs=1", "++trainer.limit_train_batches=3", "++trainer.limit_val_batches=1")
    for name, layout in {
        "one": "trainer.gpus=1",
        "dp": "strategy=dp trainer.gpus=2",
        "ddp": "strategy=ddp trainer.gpus=2",
    }.items():
        train(*layout.split(), *short, f"output_dir={tmp_path}/{name}", **VISIBLE).succeeds()
        assert_same(checkpoint(tmp_path / name)["state_dict"], checkpoint(tmp_path / "one")["state_dict"], 1e-5)


@needs_two
@pytest.mark.parametrize("strategy", ["dp", "ddp"])
@pytest.mark.parametrize("mode", [(), ("trainer.precision=32-true", "trainer.deterministic=true")])
def test_two_gpus_compute_what_one_does(strategy, mode, tmp_path):
    train(*TOY, *mode, "trainer.gpus=1", f"output_dir={tmp_path}/one", **VISIBLE).succeeds()
    train(*TOY, *mode, "trainer.gpus=2", f"strategy={strategy}", f"output_dir={tmp_path}/two", **VISIBLE).succeeds()
    weights = [checkpoint(tmp_path / name)["state_dict"] for name in ("one", "two")]
    assert_same(*weights, 0 if mode else 1e-9)
