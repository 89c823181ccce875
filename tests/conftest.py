import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_MODE="offline", LOCKSTEP_SECRET=os.urandom(16).hex())
# Tests run side by side, and threads that spin while they wait would take each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("LOCKSTEP_TEST_DATA"):
        pytest.skip("set LOCKSTEP_TEST_DATA to the folder with the full data sets")
    return Path(os.environ["LOCKSTEP_TEST_DATA"]).resolve()


@pytest.fixture(autouse=True)
def _clean_up():
    yield
    for name in ("MASTER_PORT", "LOCKSTEP_LAUNCHER_PID"):  # a strategy sets these, and the next test is another run
        os.environ.pop(name, None)
    import harness
    import torch

    torch.use_deterministic_algorithms(False)  # a Trainer sets this for the whole process
    while harness.Job.started:  # a failed test's endless run would hold up all the others
        harness.Job.started.pop().end()
