"""`restarts=N`, with real workers that die."""

import pytest
from harness import assert_same_run, train
from subjects import TOY, layout

pytestmark = pytest.mark.slow

EXACT = (*TOY, "trainer.deterministic=true", "trainer.precision=32-true", "+model.dropout=0.0")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(*EXACT, f"output_dir={folder}").succeeds()
    return folder


@pytest.mark.parametrize(
    ("name", "fault", "options"),
    [
        ("ddp3", "SIGKILL train 6 1", ()),
        ("ddp2", "SIGKILL train 1 0", ()),  # before the first checkpoint
        ("single1", "SIGKILL test * 0", ()),
        ("ddp2", "SIGSTOP train 6 1", ("timeout=4",)),
        ("ddp2", "loop train 6 1", ("timeout=4",)),
        ("ddp2", "SIGKILL loader * 1", ("data.num_workers=1",)),
    ],
)
def test_a_run_that_loses_a_worker_ends_as_an_unbroken_one(name, fault, options, unbroken, tmp_path):
    once = {"FAULT": fault, "FAULT_MARK": str(tmp_path / "mark"), "FAULT_ONCE": "1"}
    job = train(*EXACT, *layout(name), *options, "restarts=2", cwd=tmp_path, **once).succeeds().leaves_nothing()
    assert job.output.count("Starting the workers again") == 1, job.output
    [folder] = tmp_path.glob("outputs/*/*")
    assert_same_run(folder, unbroken, 0)


@pytest.mark.parametrize(("fault", "restarts"), [("SIGKILL train 1 1", 2), ("raise train 1 1", 0)])
def test_restarts_run_out_and_an_error_in_the_users_code_gets_none(fault, restarts):
    job = train(*TOY, *layout("ddp2"), "restarts=2", FAULT=fault).wait().leaves_nothing()
    assert (job.status, job.output.count("Starting the workers again")) == (1, restarts), job.output


def test_restarts_do_not_open_another_runs_folder(unbroken):
    train(*EXACT, "restarts=2", f"output_dir={unbroken}").refuses("already holds a run")


def test_restarts_that_could_not_work_are_refused():
    task = {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    task |= {"GROUP_WORLD_SIZE": "1", "GROUP_RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2"}
    train(*TOY, "restarts=1", **task).refuses("torchrun --max-restarts=1")
    train(*TOY, TORCHELASTIC_MAX_RESTARTS="1", **task).refuses("Add output_dir")
    train(*TOY, "restarts=-1").refuses("a whole number from 0")
