import pandas as pd
import pytest
from harness import checkpoint, metrics, train
from subjects import TOY, layout

from lockstep.callbacks import pruning

optuna = pytest.importorskip("optuna")
SEARCH = ("-m", *TOY, "hparams_search=optuna", "optimizer.lr=tag(log,interval(1e-4,1e-1))")


def study(folder):
    return optuna.load_study(study_name=pruning.STUDY_NAME, storage=pruning.storage(str(folder / "study.log")))


def test_an_interrupted_and_extended_search_equals_an_unbroken_one(tmp_path):
    search = (*SEARCH, "+model.width=range(2,9,2)", "hparams_search.sampler.n_startup_trials=2", "trainer.max_epochs=1")
    whole = train(*search, "hparams_search.n_trials=3", "output_dir=whole", cwd=tmp_path).succeeds()
    parts = (*search, "output_dir=parts", "resume=true")
    assert train(*parts, "hparams_search.n_trials=1", cwd=tmp_path, FAULT="SIGTERM train 2 0").wait().status == 143
    assert "Resuming at step" in train(*parts, "hparams_search.n_trials=3", cwd=tmp_path).succeeds().output

    table, again = (pd.read_csv(tmp_path / name / "trials.csv") for name in ("whole", "parts"))
    pd.testing.assert_frame_equal(table, again)
    assert table["optimizer.lr"].between(1e-4, 1e-1).all()
    assert table["optimizer.lr"].nunique() == 3
    assert (
        f"optimizer.lr={table['optimizer.lr'][table['val/rmse'].idxmin()]} "
        in whole.output.partition("best setting")[2]
    )
    assert study(tmp_path / "whole").best_value == pytest.approx(table["val/rmse"].min())
    assert (tmp_path / "whole" / "search.png").is_file()

    train(*parts, "data.batch_size=5", cwd=tmp_path).refuses("data.batch_size")
    train(*parts, "trainer.max_epochs=2", cwd=tmp_path).refuses("trainer.max_epochs")


def test_a_poor_trial_is_pruned_on_all_ranks(tmp_path):
    pruner = "+hparams_search.pruner={_target_:optuna.pruners.ThresholdPruner,upper:0.0,n_warmup_steps:1}"
    options = ("~hparams_search.pruner", pruner, "hparams_search.n_trials=1", *layout("ddp2"))
    job = train(*SEARCH, *options, f"output_dir={tmp_path}").succeeds()
    assert job.output.count("Pruned") == 1
    assert checkpoint(tmp_path / "trial-001")["global_step"] == 8  # two epochs of three
    assert pd.read_csv(tmp_path / "trials.csv")["status"].tolist() == ["pruned"]
    assert study(tmp_path).trials[0].state == optuna.trial.TrialState.PRUNED


def test_a_search_averages_over_seeds_instead_of_choosing_one(tmp_path):
    train(*SEARCH, "seed=1,2", "hparams_search.n_trials=1", f"output_dir={tmp_path}").succeeds()
    scores = [metrics(tmp_path / f"trial-001_seed-{seed}")["val/rmse"] for seed in (1, 2)]
    (trial,) = study(tmp_path).trials
    assert (list(trial.params), trial.value) == (["optimizer.lr"], pytest.approx(sum(scores) / 2))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-m", "optimizer.lr=interval(0.1,1)"], ["hparams_search=optuna"]),
        (["-m", "hparams_search=optuna"], ["nothing to search"]),
        ([*SEARCH, "hparams_search.n_trials=0"], ["n_trials=0"]),
        ([*SEARCH, "data.batch_size=interval(4,9)"], ["data.batch_size=4.0", "whole number"]),
        ([*SEARCH, "optimizer.weight_decay=tag(log,interval(0,1))"], ["optimizer.weight_decay"]),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_its_first_trial(options, words, tmp_path):
    train(*options, cwd=tmp_path).refuses(*words)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
