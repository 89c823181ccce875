"""The shell scripts, with stand-ins for the commands that they call."""

import os
import subprocess

import pytest
from harness import ROOT


def run(folder, command, stand_ins, **variables):
    for name, script in stand_ins.items():
        (folder / name).write_text(f'#!/bin/bash\necho {name} "$@" >> calls\n{script}\n')
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", **variables}
    status = subprocess.run(command, cwd=folder, env=environment, timeout=60).returncode
    return status, (folder / "calls").read_text().splitlines()


@pytest.mark.parametrize(
    ("array", "id"), [({}, "41"), ({"SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": "0"}, "41_0")]
)
def test_a_job_near_its_limit_signals_and_requeues_itself_alone(tmp_path, array, id):
    slurm = {
        "srun": "kill -USR1 $PPID; until [ -e signalled ]; do sleep 0.01; done; exit 138",
        "scancel": "touch signalled",
        "scontrol": "echo JobState=RUNNING",
    }
    status, calls = run(tmp_path, ["bash", ROOT / "scripts/train.sbatch"], slurm, SLURM_JOB_ID="41", **array)
    assert calls[1:] == [f"scancel --signal=USR1 {id}", f"scontrol show job {id}", f"scontrol requeue {id}"]
    assert status == 138


@pytest.mark.parametrize("command", ["rerun", "compare", "verify", "export", "new"])
def test_the_image_passes_each_command_to_lockstep(tmp_path, command):
    found = run(tmp_path, ["sh", ROOT / "entrypoint.sh", command, "outputs/a"], {"lockstep": ""})
    assert found == (0, [f"lockstep {command} outputs/a"])
