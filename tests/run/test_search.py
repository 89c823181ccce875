import itertools
import resource
import signal
from contextlib import contextmanager

import pandas as pd
import pytest
from harness import checkpoint, metrics, train
from omegaconf import OmegaConf
from subjects import TOY, layout

from lockstep import UsageError
from lockstep.config import command_line, settings
from lockstep.run.sweeps.space import Space
from lockstep.run_folder.folder import write_metrics

optuna = pytest.importorskip("optuna")
SEARCH = ("-m", *TOY, "hparams_search=optuna", "optimizer.lr=tag(log,interval(1e-4,1e-1))")


def study(folder):
    journal = optuna.storages.journal.JournalFileBackend(str(folder / "study.log"))
    return optuna.load_study(study_name="lockstep", storage=optuna.storages.JournalStorage(journal))


def search(folder, count, *given):
    from lockstep.run.sweeps.search import Search

    given = ["-m", *TOY, "hparams_search=optuna", f"hparams_search.n_trials={count}", *given]
    request = command_line.parse("train", [*given, f"output_dir={folder}", "resume=true"])
    head = request.compose()
    return Search(Space(request, head), OmegaConf.to_container(head.hparams_search), [settings.resolve(head)], folder)


def finish(plan, jobs=None):
    """Gives each trial a score without training, and returns the study's points."""
    for job in jobs or plan.jobs():
        write_metrics(job.path, {"val/rmse": job.composed.optimizer.lr})
        plan.record(job, 0)
    return [trial.params for trial in study(plan.path).trials if trial.value is not None]


def sampler(name):
    return f"hparams_search.sampler._target_=optuna.samplers.{name}"


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    ("name", "more"), [("Random", {}), ("TPE", {"n_startup_trials": 3}), ("QMC", {"scramble": True})]
)
def test_a_search_in_parts_proposes_what_optuna_does_alone(name, more, tmp_path):
    given = [sampler(f"{name}Sampler"), "optimizer.lr=interval(0.1,0.9)"]
    given += [f"++hparams_search.sampler.{key}={value}" for key, value in more.items()]
    for count in (2, 4, 7):
        points = finish(search(tmp_path, count, *given))
    alone = optuna.create_study(sampler=getattr(optuna.samplers, f"{name}Sampler")(seed=0, **more))
    alone.optimize(lambda trial: trial.suggest_float("optimizer.lr", 0.1, 0.9), 7)
    assert points == [trial.params for trial in alone.trials]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("side_by_side", [False, True])
@pytest.mark.parametrize(
    "given",
    [
        [sampler("GridSampler")],
        [sampler("GridSampler"), "+hparams_search.sampler.search_space={optimizer.lr:[0.1,0.2]}"],
        [sampler("BruteForceSampler")],
    ],
)
@pytest.mark.slow
def test_a_sampler_that_goes_through_all_points_takes_each_once_and_ends(given, side_by_side, tmp_path):
    given = (*given, "optimizer.lr=0.1,0.2", "+model.width=range(1,3)")
    finish(search(tmp_path, 1, *given))
    plan = search(tmp_path, 20, *given)
    points = finish(plan, list(plan.jobs()) if side_by_side else None)
    assert sorted(tuple(each.values()) for each in points) == list(itertools.product(("0.1", "0.2"), (1, 2)))
    assert not list(search(tmp_path, 20, *given).jobs())


def test_a_trial_gets_a_choices_secret_and_the_study_does_not(tmp_path):
    plan = search(tmp_path, 1, "+data.url='https://plum@a','https://plum@b'")
    (job,) = plan.jobs()
    finish(plan, [job])
    assert job.composed.data.url.startswith("https://plum@")
    assert "plum" not in (tmp_path / "study.log").read_text()


@contextmanager
def files_limited_to(size):
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("room", [10, 300, 700, "joined"])
def test_a_search_goes_on_after_a_full_disk_has_cut_its_journal(room, tmp_path):
    given, journal = ("optimizer.lr=interval(0.1,0.9)",), tmp_path / "study.log"
    first, plan = finish(search(tmp_path, 1, *given)), search(tmp_path, 3, *given)
    if room == "joined":  # as a later start used to leave it
        journal.write_text(journal.read_text() + '{"op_code":4,"wor' + journal.read_text().splitlines(True)[0])
    else:
        with files_limited_to(journal.stat().st_size + room), pytest.raises(UsageError, match=r"write .*study\.log"):
            finish(plan)
        assert not journal.read_text().endswith("\n")
    points = finish(search(tmp_path, 3, *given))
    assert (points[:1], len({each["optimizer.lr"] for each in points})) == (first, 3)


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_poor_trial_is_pruned_on_all_ranks(tmp_path):
    pruner = "+hparams_search.pruner={_target_:optuna.pruners.ThresholdPruner,upper:0.0,n_warmup_steps:1}"
    options = ("~hparams_search.pruner", pruner, "hparams_search.n_trials=1", *layout("ddp2"))
    job = train(*SEARCH, *options, f"output_dir={tmp_path}").succeeds()
    assert job.output.count("Pruned") == 1
    assert checkpoint(tmp_path / "trial-001")["global_step"] == 8  # two epochs of three
    assert pd.read_csv(tmp_path / "trials.csv")["status"].tolist() == ["pruned"]
    assert study(tmp_path).trials[0].state == optuna.trial.TrialState.PRUNED


def test_a_search_stops_at_the_first_trial_that_cannot_read_the_data(tmp_path):
    data = ("experiment=regression", "data=table", "data.path=absent.csv", "data.target=price")
    train("-m", *data, *SEARCH[-2:], "output_dir=search", cwd=tmp_path).refuses("absent.csv", "resume=true")
    assert len(study(tmp_path / "search").trials) == 1


@pytest.mark.slow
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
