import gc
import os
from pathlib import Path

import pytest
import simulated_gpu
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_MODE="offline", LOCKSTEP_SECRET=os.urandom(16).hex())
# Tests run side by side, and threads that spin while they wait would take each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a module's fixture go to one worker, or each worker would make it."""
    for item in items:
        shared = [name for name, kinds in item._fixtureinfo.name2fixturedefs.items() if kinds[-1].scope == "module"]
        if shared:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    gc.freeze()  # the libraries' objects, which would make each full collection take a second


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        count = torch.cuda.device_count()
        if not count:
            pytest.skip(os.environ.get("WHY_NO_GPU", "needs a GPU; `make test-gpu` simulates them"))
        if count < marker.kwargs.get("count", 1):
            pytest.skip(f"needs {marker.kwargs['count']} GPUs")
        if marker.kwargs.get("real") and simulated_gpu.is_active():
            pytest.skip("needs a real GPU")
        if marker.kwargs.get("simulated") and not simulated_gpu.is_active():
            pytest.skip("needs the simulator")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A race between streams fails the test. In a child process, it changes the exit status."""
    if not simulated_gpu.is_active():
        return (yield)
    try:
        result = yield
        assert not simulated_gpu.counts()["races"], f"streams race at {list(simulated_gpu.places('races'))}"
        return result
    finally:
        simulated_gpu.forget()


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
