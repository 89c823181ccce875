"""What reaches a data module, and what is refused instead of being ignored."""

import pytest
import pytorch_lightning as pl
from harness import train

import lockstep
from lockstep.config import build, objects, options, settings


class Released(lockstep.DataModule):
    """Written before folds and drop_last existed."""

    def __init__(self, batch_size):
        super().__init__(batch_size)

    def load(self):
        return dict(zip(("train", "val"), self.split(10, 0.1), strict=True))


class OwnDefault(pl.LightningDataModule):
    def __init__(self, drop_last=True):
        super().__init__()
        self.drop_last = drop_last


@pytest.fixture
def data(monkeypatch):
    def make(kind, *overrides):
        monkeypatch.setattr(lockstep, "_subject", kind, raising=False)
        given = ["data._target_=lockstep._subject", "data.batch_size=3", *overrides]
        return build.data(settings.resolve(options.parse("train", given).compose()))

    return make


def test_folds_and_drop_last_reach_a_data_module_that_does_not_take_them(data):
    built = data(Released, "data.folds=2", "data.fold=1", "data.drop_last=true")
    built.setup("fit")
    assert ([len(batch) for batch in built.train_dataloader()], len(built.splits["val"])) == ([3], 5)


def test_a_plain_data_module_keeps_its_own_default_and_refuses_what_it_would_ignore(data):
    assert (data(OwnDefault).drop_last, data(OwnDefault, "data.drop_last=false").drop_last) == (True, False)
    with pytest.raises(lockstep.UsageError, match=r"data\.folds would be ignored"):
        data(OwnDefault, "data.folds=5")


def test_lightnings_own_classes_may_be_named_in_either_spelling():
    built = objects.instantiate("callbacks.timer", {"_target_": "lightning.pytorch.callbacks.Timer"})
    assert type(built) is pl.callbacks.Timer


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["experiment=vae", "data=scenes"], ["VAE takes", "pictures with boxes"]),
        (["experiment=regression", "data._target_=subjects.Lines"], ["needs numbers, categories"]),
        (["model._target_=mine.Triples", "data._target_=subjects.Lines"], ["a list of 2", "a, b, c = batch"]),
    ],
)
def test_a_model_and_data_that_do_not_fit_get_a_message(overrides, words, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import subjects\nclass Triples(subjects.Toy):\n def evaluation_step(self, batch, stage):\n  a, b, c = batch\n"
    )
    train(*overrides, cwd=tmp_path).refuses(*words)
