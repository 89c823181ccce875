"""`import lightning as L` works as `import pytorch_lightning` does, and a mixture of the two is refused."""

import subprocess
import sys

import pytest
import pytorch_lightning as pl

import lockstep

UNIFIED = """
import sys
import lightning as L, torch, lockstep

class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def training_step(self, batch):
        loss = (self.slope * batch - 2 * batch).square().mean()
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)

def slope(strategy, devices, *callbacks):
    quiet = dict(logger=False, enable_model_summary=False, accelerator="cpu", max_epochs=2)
    L.Trainer(strategy=strategy, devices=devices, callbacks=list(callbacks), **quiet).fit(model := Line(), rows)
    return model.slope.item()

rows = torch.utils.data.DataLoader(torch.linspace(-1, 1, 9).double(), 5)
sys.ps1 = ">>> "  # so that ddp forks, and need not import Lightning again
ours = [
    slope(lockstep.DDPStrategy(), 2),
    slope(lockstep.DPStrategy(), 1, lockstep.callbacks.Progress()),
    slope(lockstep.DPStrategy(), 2, lockstep.callbacks.Checkpoints(".", "loss")),
]
torch.testing.assert_close(ours, [slope("auto", 1)] * 3, rtol=0, atol=1e-12)
lockstep.verify(Line(), rows)
assert "pytorch_lightning" not in sys.modules
"""


@pytest.mark.slow
def test_the_strategies_callbacks_and_verify_work_with_the_unified_package(tmp_path):
    pytest.importorskip("lightning")
    done = subprocess.run([sys.executable, "-c", UNIFIED], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["DPStrategy", "DDPStrategy"])
def test_the_other_spellings_trainer_is_told_that_the_two_do_not_mix(name):
    strategy = getattr(lockstep, name)
    assert issubclass(strategy, pl.strategies.Strategy)
    lightning = pytest.importorskip("lightning")
    with pytest.raises(lockstep.UsageError, match=r"do not mix.* LOCKSTEP_LIGHTNING=lightning\.pytorch"):
        lightning.Trainer(strategy=strategy(), accelerator="cpu")
