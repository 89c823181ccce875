"""The real W&B client and its real commands, against a server on loopback that can go down."""

import os
import shlex
import signal
import sys

import pytest
from harness import Job, checkpoint, metrics, train, until
from loggers.wandb_server import KEY, Server
from subjects import TOY

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path, monkeypatch):
    with Server() as server:
        for name in [name for name in os.environ if name.startswith("WANDB_") and name != "WANDB_ERROR_REPORTING"]:
            monkeypatch.delenv(name)
        for name in ("HOME", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            monkeypatch.setenv(name, str(tmp_path))
        monkeypatch.setenv("NETRC", str(tmp_path / ".netrc"))
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()


def _wandb(arguments):
    from wandb.cli import cli

    sys.argv[0] = "wandb"
    return cli.cli(arguments, standalone_mode=False) or 0


def wandb(folder, *arguments):
    return Job(_wandb, *arguments, cwd=folder, WANDB_API_KEY=KEY if arguments[0] == "sync" else None).succeeds()


def start(folder, *options, **environment):
    arguments = (*TOY, "logger=wandb", "output_dir=my run", "resume=true", *options)
    return train(*arguments, cwd=folder, **{"WANDB_API_KEY": KEY} | environment)


def upload_as_printed(folder, output):
    printed = next(line for line in output.splitlines() if "To upload" in line)
    wandb(folder, *shlex.split(printed[printed.index("wandb sync") :])[1:])


def steps(server):
    return [row["trainer/global_step"] for row in server.history if "train/loss_step" in row]


def test_a_run_is_online_after_wandb_login(server, tmp_path):
    wandb(tmp_path, "login", KEY)
    output = start(tmp_path, WANDB_API_KEY=None).succeeds().output
    assert "offline" not in output
    assert (steps(server), server.exit_codes) == (list(range(12)), [0])


@pytest.mark.parametrize(("command", "folders"), [("offline", 1), ("disabled", 0)])
def test_the_clients_own_switches_hold(command, folders, server, tmp_path):
    wandb(tmp_path, command)
    start(tmp_path).succeeds()
    assert server.asked == []
    assert len(list(tmp_path.glob("my run/wandb/*run-*"))) == folders


def test_a_run_that_resumes_during_an_outage_goes_offline_and_its_upload_continues_the_online_part(server, tmp_path):
    assert start(tmp_path, FAULT="SIGTERM train 5 0").wait().status == 143
    assert steps(server) == list(range(6))
    server.down = "UpsertBucket|RunResumeStatus"
    output = start(tmp_path, WANDB_INIT_TIMEOUT="1").succeeds().output
    assert "W&B is offline, since it could not start online" in output, output
    server.down = None
    upload_as_printed(tmp_path, output)
    assert (steps(server), len(server.runs)) == (list(range(12)), 1)
    assert [row["_step"] for row in server.history] == list(range(len(server.history)))


def test_the_final_upload_has_a_deadline_and_the_printed_command_sends_the_rest(server, tmp_path):
    server.down = "file_stream"
    job = start(tmp_path, WANDB_FINISH_TIMEOUT="1")
    until((tmp_path / "my run" / "metrics.json").exists)
    assert job.wait(30).status == 0, job.output
    assert steps(server) == []
    server.down = None
    upload_as_printed(tmp_path, job.output)
    assert steps(server) == list(range(12))


def test_a_stopped_run_does_not_wait_out_an_outage(server, tmp_path):
    server.down = "file_stream"
    job = start(tmp_path, "trainer.max_epochs=100000", "scheduler=none")
    until((tmp_path / "my run" / "checkpoints" / "last.ckpt").exists)
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait(30).status == 143, job.output
    assert "Traceback" not in job.output, job.output
    server.down = None
    upload_as_printed(tmp_path, job.output)
    assert steps(server) == list(range(checkpoint(tmp_path / "my run")["global_step"]))


def _train_impatiently(arguments):
    from lockstep.loggers import weights_and_biases
    from lockstep.run import cli

    weights_and_biases.TABLE_SECONDS = weights_and_biases.HURRIED_SECONDS = 1
    return cli.train(arguments)


def test_an_outage_during_a_tables_upload_does_not_end_the_training(server, tmp_path):
    server.down = "Artifact"
    options = ("experiment=classifier", "trainer.max_epochs=3", "trainer.limit_train_batches=2", "logger=wandb")
    options += ("logger.wandb.log_model=true", "callbacks=[pictures]", "timeout=15", f"output_dir={tmp_path}/run")
    job = Job(_train_impatiently, *options, WANDB_API_KEY=KEY, WANDB_FINISH_TIMEOUT="1").wait(60)
    assert (job.status, job.output.count("Traceback")) == (0, 0), job.output
    assert server.refused > 0
    assert metrics(tmp_path / "run")["test/samples"] == 500
