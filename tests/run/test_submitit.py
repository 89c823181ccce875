"""Hydra's submitit launcher, with real jobs. Small scripts stand in for SLURM's commands."""

import os
import signal
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest
from harness import assert_same, checkpoint, train, until
from subjects import TOY, layout

pytest.importorskip("submitit")
pytestmark = pytest.mark.slow

SLURM = {
    "sbatch": """
        (
          export SLURM_JOB_ID=7 SLURM_NTASKS=1 SLURM_JOB_NUM_NODES=1 SLURM_NODEID=0 SLURM_PROCID=0 SLURM_LOCALID=0
          cp "$1" job.sh
          bash job.sh
          while rm requeued; do FAULT="- - - -" bash job.sh; done
        ) > slurm.log 2>&1 &
        echo Submitted batch job 7
    """,
    "srun": 'while [ "$2" != -u ]; do shift; done; echo $$ > task.pid; exec "$@"',
    "scontrol": '[ "$*" = "requeue 7" ] && touch requeued',
    "sacct": "echo 'JobID|State|NodeList'; echo '7|RUNNING|here'",
}


def test_submitit_runs_the_trials_locally_and_one_may_diverge(tmp_path):
    sweep = ("-m", *TOY, "optimizer=sgd", "optimizer.lr=1e200,0.1", "hydra/launcher=submitit_local")
    sweep += ("name='https://hunter2hunter2@host'",)
    job = train(*sweep, "output_dir=sweep", cwd=tmp_path).wait()
    assert job.status == 1, job.output
    assert pd.read_csv(tmp_path / "sweep" / "trials.csv")["status"].tolist() == ["diverged", "finished"]
    assert len(list(tmp_path.glob("sweep/.submitit/*/*_log.out"))) == 2
    assert (tmp_path / "sweep/.submitit").stat().st_mode & 0o077 == 0
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


@pytest.mark.parametrize(
    ("options", "least", "most"), [((), 365 * 86400, 2**31), (("hydra.launcher.timeout_min=60",), 3600, 3600)]
)
def test_a_local_trial_has_no_time_limit_unless_one_is_given(options, least, most, tmp_path):
    sweep = "-m", *TOY, "trainer.max_epochs=1", "hydra/launcher=submitit_local", *options
    train(
        *sweep, "+limit=${oc.env:SUBMITIT_LOCAL_TIMEOUT_S,0}", "name=${limit}", "output_dir=sweep", cwd=tmp_path
    ).succeeds()
    assert least <= int(checkpoint(tmp_path / "sweep" / "trial")["lockstep"]["config"]["limit"]) <= most


def signal_the_task(tmp_path, number):
    """As SLURM does: to each of its processes."""
    task = psutil.Process(int((tmp_path / "task.pid").read_text()))
    for process in [*task.children(recursive=True), task]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.parametrize("preempted", [False, True], ids=["time limit", "pre-emption"])
def test_a_slurm_job_saves_when_warned_is_requeued_and_ends_like_an_unbroken_run(preempted, tmp_path):
    (tmp_path / "bin").mkdir()
    for name, script in SLURM.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    launcher = ("hydra/launcher=submitit_slurm", "hydra.launcher.partition=small", "hydra.launcher.max_num_timeout=1")
    environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "FAULT": "sleep2 train 5 0", "FAULT_MARK": "mark"}
    job = train("-m", *TOY, *layout("ddp2"), *launcher, "output_dir=sweep", cwd=tmp_path, **environment)
    until((tmp_path / "mark").exists, 250)
    log = tmp_path / "sweep" / "trial" / "output.log"
    if preempted:  # SIGTERM comes first, and here the workers have saved and ended before the warning follows
        signal_the_task(tmp_path, signal.SIGTERM)
        until(lambda: not psutil.Process(int((tmp_path / "task.pid").read_text())).children())
        time.sleep(2)
    signal_the_task(tmp_path, signal.SIGUSR2)
    job.succeeds()
    assert "--partition=small" in (tmp_path / "job.sh").read_text()
    assert "Resuming at step" in log.read_text()
    assert "most recent call" not in log.read_text()
    train(*TOY, "output_dir=alone", cwd=tmp_path).succeeds()
    assert_same(checkpoint(tmp_path / "sweep" / "trial")["state_dict"], checkpoint(tmp_path / "alone")["state_dict"])
