"""The library works without Hydra, and `make lint` notices a name that a layer has not declared."""

import runpy
import subprocess
import sys

import pytest
from harness import ROOT

problems = runpy.run_path(str(ROOT / "tools" / "check_names.py"))["problems"]

WITHOUT_HYDRA = """
import sys
import importlib.metadata

# As if they were not installed: Lightning asks for their metadata, and an import fails.
sys.modules["hydra"] = sys.modules["omegaconf"] = None
stock = importlib.metadata.Distribution.from_name
hidden = {"hydra-core": "not-installed", "omegaconf": "not-installed"}
importlib.metadata.Distribution.from_name = lambda name: stock(hidden.get(name, name))

import pytorch_lightning as pl
import lockstep
from lockstep_examples.data.digits import Digits
from lockstep_examples.models.classifier import Classifier

for name in set(lockstep.__all__) - {"load"}:  # which builds a model from its config
    getattr(lockstep, name)
callbacks = [lockstep.callbacks.Checkpoints("run", "val/loss"), lockstep.callbacks.Progress()]
options = {"strategy": lockstep.DPStrategy(), "accelerator": "cpu", "devices": 2, "max_epochs": 1}
trainer = pl.Trainer(callbacks=callbacks, logger=lockstep.loggers.History("run"), **options)
trainer.fit(Classifier(hidden=32), datamodule=Digits())
assert trainer.callback_metrics["val/accuracy"] > 0.5
assert not [name for name in sys.modules if name.startswith(("lockstep.run", "lockstep.config"))]
"""


@pytest.mark.slow
def test_the_library_trains_without_hydra(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_HYDRA], cwd=tmp_path, check=True)
    assert (tmp_path / "run" / "best.ckpt").is_file()


@pytest.mark.parametrize("user", ["lockstep/run/command.py", "lockstep_examples/model.py", "lockstep_data/reader.py"])
@pytest.mark.parametrize(
    ("code", "refused"),
    [
        ("from lockstep.files import shown", None),
        ("from lockstep import files\nfiles.shown.attribute", None),
        ("from lockstep.files import other", "lockstep.files.other"),
        ("from lockstep import files as f\nf.other()", "lockstep.files.other"),
        ("import lockstep.files\nlockstep.files.other", "lockstep.files.other"),
        ("def late():\n    from lockstep import inner", "lockstep.inner"),
    ],
)
def test_only_declared_names_may_cross_a_layer(user, code, refused, tmp_path):
    files = {
        "lockstep/__init__.py": '__all__ = ["Module"]',
        "lockstep/files.py": '__all__ = ["shown"]',
        "lockstep/inner.py": "from lockstep.files import other",
        user: code,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert [line.split()[1] for line in problems(tmp_path)] == ([refused] if refused else [])
