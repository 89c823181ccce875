"""Faults injected into real processes. The run must end soon, say why once, and leave nothing behind."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import pytorch_lightning as pl
from harness import QUIET, ROOT, Job, assert_same_run, checkpoint, metrics, start_ranks, train, until
from PIL import Image
from subjects import TOY, Lines, Toy, layout

import lockstep
from lockstep.distributed import group, watchdog
from lockstep.run import cli

ENDLESS = ("trainer.max_epochs=100000", "scheduler=none")
OUTLASTING = """
import os, lockstep, pytorch_lightning as pl
from harness import ROOT, QUIET, until
from oracle import Net, batches

parent = os.getppid()
trainer = pl.Trainer(strategy=lockstep.DDPStrategy(), accelerator="cpu", devices=2, max_epochs=1, **QUIET)
trainer.fit(Net(), batches())
if trainer.global_rank == 1:
    until(lambda: os.getppid() != parent)
    print("outlasted")
"""


@pytest.fixture
def ends(tmp_path):
    def run(name, fault, *options, within):
        mark = tmp_path / "mark"
        job = train(*TOY, *layout(name), *options, f"output_dir={tmp_path}/run", FAULT=fault, FAULT_MARK=str(mark))
        until(lambda: mark.exists() or "Error" in job.output or "Run folder" in job.output)
        assert job.wait(within).leaves_nothing(5).status not in (0, None), job.output
        assert job.output.count("\nError: ") == 1, job.output
        assert "by peer" not in job.output, job.output
        return job.output

    return run


@pytest.mark.parametrize(("name", "where"), [("ddp3", "Rank 1 failed"), ("dp2", "The run failed")])
@pytest.mark.slow
def test_a_workers_error_is_shown_once_with_its_traceback(ends, name, where):
    output = ends(name, f"raise train 2 {int(name != 'dp2')}", "data.num_workers=1", "+model.dropout=0.0", within=20)
    assert where in output
    assert output.count("Traceback") == output.count("ZeroDivisionError: a bug in the user's model") == 1
    assert "subjects.py" in output


def test_an_error_on_every_rank_is_shown_once(ends):
    assert ends("ddp3", "raise val * *", within=20).count("Traceback") == 1


@pytest.mark.slow
def test_a_rank_that_fails_after_rank_0_has_gone_adds_nothing_to_its_error(tmp_path):
    def fail(_make_trainer):
        first = psutil.Process(group.current.broadcast("rank 0's process", os.getpid()))
        if group.current.rank == 1:
            until(lambda: first.status() == psutil.STATUS_ZOMBIE)
        raise lockstep.UsageError(f"From rank {group.current.rank}.")

    job = start_ranks(2, fail, tmp_path, tick=4)  # a launcher that is slow to end rank 1
    assert job.refuses().output.strip() == "Error: From rank 0."


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("SIGKILL train 2 1", "Rank 1 was killed by SIGKILL"),
        ("SIGKILL val * 0", "Rank 0 was killed by SIGKILL"),
        ("exit train 2 1", "Rank 1 exited early"),
    ],
)
def test_a_worker_that_dies_is_named(ends, fault, words):
    assert words in ends("ddp2", fault, "data.num_workers=1", within=20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "options", "who", "stack"),
    [
        ("ddp3", "loop train 2 1", (), "Rank 1 is behind", "in training_step"),
        ("ddp2", "loop val * 0", (), "Rank 0 is behind", "in evaluation_step"),
        ("ddp2", "loop loader * 1", (), "Rank 1 is behind", "in __getitem__"),
        ("ddp2", "loop loader * 1", ("data.num_workers=1",), "Rank 1 is behind", "queues.py|connection.py"),
        ("single1", "loop evaluation-loader * 0", (), "The run is behind", "in __getitem__"),
        ("ddp2", "SIGSTOP train 2 1", (), "Rank 1 is behind", "in training_step"),
        ("ddp2", "SIGSTOP train 2 0", (), "Rank 0 is behind", "in training_step"),
        ("ddp2", "hold train 2 1", (), "Rank 1 is behind", "in training_step"),
        ("ddp2", "spin train 2 1", ("timeout=3",), "Rank 1 is behind", "in training_step"),
        ("dp3", "loop train 2 0", (), "The run is behind", "in training_step"),
        ("single1", "SIGSTOP train 2 0", (), "The run is behind", "in training_step"),
        ("single1", "loop test * 0", (), "The run is behind", "in evaluation_step"),
        ("ddp2", "SIGSTOP download * 0", (), "Rank 0 is behind", "in prepare_data"),
        ("ddp2", "loop download * 0", (), "Rank 0 is behind", "in prepare_data"),
    ],
)
def test_a_stall_is_named_with_its_stack(ends, name, fault, options, who, stack):
    output = ends(name, fault, "timeout=6", *options, within=6 + 30)
    assert who in output
    assert output.count("is behind") == 1
    assert any(place in output for place in stack.split("|"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ("sleep0.5 val * *", ("+data.val=90",)),
        ("compute8 callback 0 1", ()),
        ("grind8 callback 0 0", ()),
        ("trickle8 download * 0", ()),
        ("compute8 loader * 1", ("data.num_workers=1",)),
    ],
)
def test_work_is_not_a_stall_and_the_other_ranks_wait_for_it(fault, options, tmp_path):
    options += ("timeout=4", "trainer.max_epochs=1", "+callbacks.slow._target_=mishaps.Sampling")
    once = {"FAULT_ONCE": "1"} if "val" not in fault else {}
    mark = tmp_path / "mark"
    job = train(*TOY, *layout("ddp2"), *options, f"output_dir={tmp_path}", FAULT=fault, FAULT_MARK=str(mark), **once)
    job.succeeds()
    assert mark.exists() and metrics(tmp_path)["test/samples"] == 9
    if fault.startswith("compute"):
        assert "Rank 1 has been at" in job.output and "Rank 0 has been at" not in job.output, job.output


@pytest.mark.slow
def test_a_named_pipe_as_data_ends_the_run_with_the_line_that_reads_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    job = train(*TOY, "data._target_=mishaps.Piped", f"+data.path={tmp_path}/pipe", "timeout=2").wait(60)
    assert job.status == 1
    assert "no progress for 2 s" in job.output and "Path(self.path).read_bytes()" in job.output


@pytest.mark.slow
def test_a_breakpoint_stops_the_first_rank_for_as_long_as_the_user_likes(tmp_path):
    def typing(arguments):
        os.dup2(os.open(tmp_path / "keys", os.O_RDWR), 0)
        sys.stdin = os.fdopen(0)
        return cli.train(arguments)

    os.mkfifo(tmp_path / "keys")
    job = Job(
        typing,
        *TOY,
        *layout("ddp2"),
        "timeout=3",
        "+callbacks.slow._target_=mishaps.Sampling",
        FAULT="breakpoint callback 0 *",
    )
    until(lambda: "(Pdb)" in job.output)
    time.sleep(6)
    (tmp_path / "keys").write_text("p place * 2\ncontinue\n")
    assert "callbackcallback" in job.succeeds().output
    assert job.output.count("(Pdb)") == 2


def running(tmp_path, *options, **environment):
    job = train(
        *TOY, *layout("ddp2"), *ENDLESS, "data.num_workers=1", *options, f"output_dir={tmp_path}", **environment
    )
    until((tmp_path / "checkpoints" / "last.ckpt").exists)
    return job


def test_workers_and_their_loaders_end_when_the_parent_is_killed(tmp_path):
    job = running(tmp_path)
    assert len(job.processes()) >= 5
    os.kill(job.pid, signal.SIGKILL)
    job.wait().leaves_nothing(30)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the parent", "to every process"])
def test_a_signal_saves_says_how_to_resume_and_exits_non_zero(number, send, tmp_path):
    job = running(tmp_path)
    send(job.pid, number)
    assert job.wait(30).leaves_nothing().status == 128 + number
    assert job.output.count(f"output_dir={tmp_path} resume=true") == 1
    assert "Error" not in job.output, job.output
    last_logged = (tmp_path / "metrics.csv").read_text().splitlines()[-1].split(",")[1]
    assert checkpoint(tmp_path)["global_step"] == int(last_logged) + 1


@pytest.mark.parametrize("logger", ["tensorboard", pytest.param("wandb", marks=pytest.mark.slow)])
def test_a_signal_to_every_process_saves_whatever_the_logger(logger, tmp_path):
    job = running(tmp_path, f"logger={logger}")
    assert job.signal_all(signal.SIGTERM).wait(30).leaves_nothing().status == 143, job.output
    assert "Traceback" not in job.output, job.output
    last_logged = (tmp_path / "metrics.csv").read_text().splitlines()[-1].split(",")[1]
    assert checkpoint(tmp_path)["global_step"] == int(last_logged) + 1


@pytest.mark.slow
@pytest.mark.parametrize("nohup", [False, True])
def test_a_run_saves_when_its_terminal_closes_unless_under_nohup(nohup, tmp_path):
    command = [sys.executable, ROOT / "train.py", *TOY, *layout("ddp2"), *ENDLESS, "callbacks=[checkpoints,progress]"]
    command = ["setsid", "--ctty", *(["nohup"] if nohup else []), *command, f"output_dir={tmp_path}"]
    window, terminal = os.openpty()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdin=terminal, stdout=terminal, stderr=terminal
    ) as run:
        try:
            until((tmp_path / "checkpoints" / "last.ckpt").exists)
            os.close(window)
            if nohup:
                step = checkpoint(tmp_path)["global_step"]
                until(lambda: checkpoint(tmp_path)["global_step"] > step + 20)
                run.terminate()
            assert run.wait(60) == 128 + (signal.SIGTERM if nohup else signal.SIGHUP)
        finally:
            run.kill()
            os.close(terminal)
    last_logged = (tmp_path / "metrics.csv").read_text().splitlines()[-1].split(",")[1]
    assert checkpoint(tmp_path)["global_step"] == int(last_logged) + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "options", "step"),
    [
        ("single1", "loop train-rows 6 0", (), 6),
        ("ddp2", "loop train-rows 6 1", (), 6),
        ("ddp2", "loop val-rows-read 45 1", ("data.num_workers=1", "+data.val=70"), None),
        ("ddp2", "loop train-rows-read 13 1", ("data.num_workers=1",), None),
        ("single1", "loop train-rows 5 0", ("+data.stream=true", "scheduler=none"), 5),
        ("ddp2", "loop train-rows 5 0", ("+data.stream=true", "scheduler=none", "+data.train=60"), 5),
    ],
)
def test_a_signal_saves_while_a_loader_hangs_and_the_run_resumes_exactly(name, fault, options, step, tmp_path):
    command, mark = (*TOY, *layout(name), "data._target_=mishaps.Hanging", *options), tmp_path / "mark"
    job = train(*command, f"output_dir={tmp_path}/run", FAULT=fault, FAULT_MARK=str(mark))
    until(mark.exists)
    time.sleep(2)  # a worker reads ahead, and the steps must catch up with it
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait(40).leaves_nothing().status == 143, job.output
    assert "Error" not in job.output, job.output
    last_logged = (tmp_path / "run" / "metrics.csv").read_text().splitlines()[-1].split(",")[1]
    assert checkpoint(tmp_path / "run")["global_step"] == (step or int(last_logged) + 1)
    train(*command, f"output_dir={tmp_path}/run", "resume=true").succeeds()
    train(*command, f"output_dir={tmp_path}/unbroken").succeeds()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["single1", "ddp2"])
def test_a_killed_loader_worker_gives_a_short_error(ends, name):
    output = ends(name, "SIGKILL loader * 0", "data.num_workers=2", within=30)
    assert "A loader worker was killed by SIGKILL" in output
    assert "Traceback" not in output, output


def script_with_loader_workers(arguments):
    data = Lines(batch_size=7, num_workers=2)
    options = QUIET | {"enable_checkpointing": True, "callbacks": lockstep.callbacks.Checkpoints(arguments[0], None)}
    try:
        pl.Trainer(strategy=lockstep.DPStrategy(), accelerator="cpu", devices=2, max_epochs=-1, **options).fit(
            Toy(), data
        )
    except SystemExit as stop:
        for worker in multiprocessing.active_children():  # as Python does when a script ends
            worker.terminate()
            worker.join()
        return stop.code


def test_a_scripts_loader_workers_last_until_it_has_saved_and_then_end(tmp_path):
    job = Job(script_with_loader_workers, tmp_path / "checkpoints")
    until((tmp_path / "checkpoints" / "last.ckpt").exists)
    assert job.signal_all(signal.SIGTERM).wait(30).leaves_nothing().status == 143, job.output
    assert "Traceback" not in job.output, job.output


@pytest.mark.slow
@pytest.mark.parametrize(("hook", "whom"), [("on_train_end", "job"), ("on_fit_end", "job"), ("on_fit_end", "rank")])
def test_a_signal_after_the_last_step_is_no_failure(hook, whom, tmp_path):
    late = ("+callbacks.late._target_=mishaps.Signal", "+callbacks.curves._target_=lockstep.callbacks.Curves")
    command = (*TOY, *layout("ddp2"), *late, f"+callbacks.curves.dirpath={tmp_path}", f"output_dir={tmp_path}")
    job = train(*command, "trainer.max_epochs=1", SIGNAL=f"{hook} {whom}").wait()
    assert job.status == 143, job.output
    assert "resume=true" in job.output
    assert "Error" not in job.output, job.output


def test_a_run_that_stopped_after_its_last_step_gets_its_curves_when_it_resumes(tmp_path):
    command = (*TOY, "callbacks=[curves]", "trainer.max_epochs=1", "+callbacks.late._target_=mishaps.Signal")
    assert train(*command, f"output_dir={tmp_path}", SIGNAL="on_train_epoch_end job").wait().status == 143
    assert not (tmp_path / "curves.png").exists()
    train(*command, f"output_dir={tmp_path}", "resume=true").succeeds()
    assert Image.open(tmp_path / "curves.png").convert("L").getextrema() == (0, 255)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "options", "who"),
    [
        ("ddp2", "loop train 6 1", (), "Rank 1 is behind"),
        ("single1", "compute999 train 6 0", ("timeout=null",), "The run is behind"),
        ("ddp2", "spin train 6 1", (), "Rank 1 is behind"),
    ],
)
def test_a_step_that_never_ends_is_named_and_ended_soon_after_a_signal(name, fault, options, who, tmp_path):
    mark = tmp_path / "mark"
    job = train(*TOY, *layout(name), *options, f"output_dir={tmp_path}/run", FAULT=fault, FAULT_MARK=str(mark))
    until(mark.exists)
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait(45).leaves_nothing().status == 143, job.output
    assert job.output.count("is behind") == 1, job.output
    assert all(words in job.output for words in (who, "after a stop signal", "in training_step")), job.output
    assert checkpoint(tmp_path / "run")["global_step"] == 4


def test_a_slow_step_may_finish_after_a_signal_if_earlier_ones_were_slow_too(tmp_path):
    def impatient(arguments):
        watchdog.STOP_SECONDS = 0.5
        return cli.train(arguments)

    mark = tmp_path / "mark"
    job = Job(impatient, *TOY, f"output_dir={tmp_path}/run", FAULT="sleep1.5 train * 0", FAULT_MARK=str(mark))
    until(mark.exists)
    time.sleep(1.7)
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait(30).status == 143 and "Error" not in job.output, job.output
    assert checkpoint(tmp_path / "run")["global_step"] >= 1


@pytest.mark.slow
def test_a_script_that_spins_and_keeps_the_interpreter_ends_with_its_stack():
    def script(_arguments):
        pl.Trainer(strategy=lockstep.DPStrategy(timeout=1), accelerator="cpu", **QUIET).fit(Toy(), Lines(batch_size=7))

    job = Job(script, FAULT="spin train 2 0").wait(60)
    assert job.status == -signal.SIGVTALRM and "in training_step" in job.output, job.output


def test_a_second_ctrl_c_exits_at_once(tmp_path):
    job = running(tmp_path / "run", FAULT="loop train 6 1", FAULT_MARK=str(tmp_path / "mark"))
    until((tmp_path / "mark").exists)
    os.killpg(job.pid, signal.SIGINT)
    until(lambda: "Ctrl-C again" in job.output)
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait(10).leaves_nothing().status == 130


@pytest.mark.slow
def test_a_job_that_is_suspended_as_a_whole_goes_on_afterwards(tmp_path):
    job = running(tmp_path, "timeout=8")
    os.killpg(job.pid, signal.SIGSTOP)
    time.sleep(10)
    step = checkpoint(tmp_path)["global_step"]
    os.killpg(job.pid, signal.SIGCONT)
    until(lambda: checkpoint(tmp_path)["global_step"] > step + 20)
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait().status == 143


@pytest.mark.slow
def test_a_scripts_other_ranks_may_outlast_rank_0_once_training_is_over(tmp_path):
    (tmp_path / "script.py").write_text(OUTLASTING)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["outlasted"]), done.stderr


@pytest.mark.slow
def test_a_scripts_other_ranks_end_if_rank_0_fails_before_they_are_up():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        environment = os.environ | {"MASTER_PORT": str(taken.getsockname()[1])}
        command = [sys.executable, ROOT / "tests" / "faults" / "a_eval_mode.py", "ddp"]
        # This returns only when every rank has closed the pipes.
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "could not meet the others" in done.stderr


def test_two_live_runs_cannot_share_a_folder(tmp_path):
    job = running(tmp_path)
    train(*TOY, *ENDLESS, f"output_dir={tmp_path}", "resume=true").refuses("Another run is using")
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait().status == 143


def test_a_full_disk_is_a_clear_error_and_the_previous_checkpoint_is_whole(tmp_path):
    job = train(*TOY, *layout("ddp2"), f"output_dir={tmp_path}", FAULT="fill train 5 0")
    job.refuses("Cannot write", ".ckpt", "resume=true").leaves_nothing()
    assert checkpoint(tmp_path)["global_step"] == 4
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]


def test_a_folder_that_cannot_be_written_is_a_clear_error():
    train(*TOY, "output_dir=/proc/run").refuses("Cannot write /proc/run")  # read-only even for root
