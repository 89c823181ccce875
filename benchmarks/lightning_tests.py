"""Lightning's own tests, with Lockstep's strategy wherever Lightning would choose its one-device strategy.

    python benchmarks/lightning_tests.py CLONE_OF_LIGHTNING

The tests that fail are run again on stock Lightning. Those that start several processes are left out, since they name
their strategy. This file is also the pytest plugin that makes the swap.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDERS = "callbacks checkpointing core loops models trainer tuner".split()


def pytest_configure():
    import lightning.pytorch as pl

    import lockstep

    connector = pl.trainer.connectors.accelerator_connector._AcceleratorConnector
    stock, ours = connector._choose_strategy, lockstep.DPStrategy

    def choose(self):
        chosen = stock(self)
        return ours() if type(chosen) is pl.strategies.SingleDeviceStrategy else chosen

    connector._choose_strategy = choose


def outcomes(clone, *arguments):
    """The names of the tests that pass, and of those that fail."""
    options = ["-q", "-rA", "--tb=no", "--show-capture=no", "--timeout=120", "-n2", "-k", "not ddp and not spawn"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.resolve()), "COLUMNS": "400"}
    environment |= {"LOCKSTEP_LIGHTNING": "lightning.pytorch", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "pytest", "--rootdir=.", *options, *arguments]
        subprocess.run(command, cwd=Path(clone, "tests"), env=environment, stdout=log)
        log.seek(0)
        lines = [line.rstrip().partition(" ") for line in log if "::" in line]
    failed = dict(rest.partition(" - ")[::2] for word, _, rest in lines if word in ("FAILED", "ERROR"))
    return {rest for word, _, rest in lines if word == "PASSED"} - set(failed), failed


if __name__ == "__main__":
    passed, failed = outcomes(sys.argv[1], "-p", "lightning_tests", *(f"tests_pytorch/{each}" for each in FOLDERS))
    control = outcomes(sys.argv[1], *{name.partition("[")[0] for name in failed})[0] if failed else set()
    ours_alone = sorted(control & set(failed))
    print(*(f"{name}: {failed[name]}" for name in ours_alone), sep="\n")
    print(f"{len(passed)} pass. {len(ours_alone)} fail that pass on stock Lightning.")
