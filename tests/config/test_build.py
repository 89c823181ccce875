"""What reaches a data module, and what is refused instead of being ignored."""

import pytest
import pytorch_lightning as pl
from harness import train

import lockstep
from lockstep.config import build, command_line, objects, settings
from lockstep.launch import topology


class Narrow(lockstep.DataModule):
    """Does not pass on its other arguments."""

    def __init__(self, batch_size):
        super().__init__(batch_size)


class OwnDefault(pl.LightningDataModule):
    def __init__(self, drop_last=True):
        super().__init__()
        self.drop_last = drop_last


@pytest.fixture
def data(monkeypatch):
    def make(kind, *overrides):
        monkeypatch.setattr(lockstep, "_subject", kind, raising=False)
        given = ["data._target_=lockstep._subject", "data.batch_size=3", *overrides]
        return build.data(settings.resolve(command_line.parse("train", given).compose()))

    return make


@pytest.mark.parametrize("option", ["data.folds=2", "data.fold=0", "data.drop_last=true"])
def test_an_option_that_the_data_module_does_not_take_is_refused(option, data):
    with pytest.raises(lockstep.UsageError, match=r"would be ignored.*\*\*kwargs"):
        data(Narrow, option)


def test_the_chosen_logger_is_the_trainers_and_the_history_is_kept_too(tmp_path):
    for choice in ("tensorboard", "[csv,tensorboard]"):
        config = settings.resolve(command_line.parse("train", [f"logger={choice}", f"output_dir={tmp_path}"]).compose())
        config = settings.in_asked_folder(config)
        trainer = build.trainer(config, topology.plan(config), [], build.loggers(config), None)
        assert [type(each).__name__ for each in (trainer.logger, *trainer.loggers[1:])] == [
            "TensorBoardLogger",
            "History",
        ]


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
    ],
)
def test_a_model_and_data_that_do_not_fit_get_a_message(overrides, words, tmp_path):
    train(*overrides, cwd=tmp_path).refuses(*words)
