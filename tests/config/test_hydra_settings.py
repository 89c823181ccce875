import pytest
import yaml
from harness import train
from subjects import TOY

from lockstep import UsageError
from lockstep.config import options, settings


def resolved(*arguments):
    return settings.resolve(options.parse("train", list(arguments)).compose())


def test_hydras_folder_environment_and_interpolations_work_in_a_run(tmp_path):
    (tmp_path / "configs" / "debug").mkdir(parents=True)
    (tmp_path / "configs" / "debug" / "notes.yaml").write_text(
        "# @package _global_\nout: ${hydra:runtime.output_dir}/x\ncwd: ${hydra:runtime.cwd}\nset: ${oc.env:COLOUR,none}"
    )
    hydra = ("hydra.run.dir=runs/${seed}", "+hydra.job.env_set.COLOUR=red", "hydra.job.name=acorn")
    train(*TOY, "trainer.max_steps=1", "debug=notes", *hydra, cwd=tmp_path).succeeds()
    config = yaml.safe_load((tmp_path / "runs" / "0" / "config.yaml").read_text())
    assert [config[key] for key in ("out", "cwd", "set", "name")] == [
        "${output_dir}/x",
        str(tmp_path),
        "red",
        "acorn",
    ]


@pytest.mark.parametrize(
    ("arguments", "folder"),
    [
        (["output_dir=${hydra:runtime.output_dir}"], None),
        (["+paths.out=${hydra:runtime.output_dir}", "output_dir=${paths.out}"], None),
        (["hydra.run.dir=a", "output_dir=b"], "b"),
        (["hydra.job.chdir=false", "hydra.output_subdir=null", "hydra/job_logging=disabled"], None),
    ],
)
def test_other_templates_ways_of_naming_the_run_folder_are_understood(arguments, folder):
    assert resolved(*arguments)["output_dir"] == folder


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("hydra.job.chdir=true", "output_dir"),
        ("hydra.verbose=true", "logging"),
        ("hydra/job_logging=stdout", "logging"),
        ("hydra/job_logging=colorlog", "its own messages"),
        ("+hydra.callbacks.mine._target_=my.Callback", "Lightning callback"),
        ("hydra/launcher=submitit_local", "Add -m"),
        ("parallel_trials=2", "Add -m"),
        ("-m hydra.run.dir=a", "output_dir"),
        ("-m hydra.sweep.subdir=a", "named after its values"),
        ("-m hydra/sweeper=optuna", "hparams_search=optuna"),
        ("-m hydra.sweeper.n_trials=3", "hparams_search=optuna"),
        ("-m hydra.sweeper.max_batch_size=3", "parallel_trials"),
        ("-m hydra/launcher=submitit_local hydra.launcher.timeout=3", "hydra.launcher.timeout_min"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_with_our_way_to_do_it(arguments, advice):
    with pytest.raises(UsageError, match=advice):
        resolved(*arguments.split())


def test_a_glob_sweeps_over_a_groups_choices():
    assert options.values_of("optimizer=glob(*,exclude=adamw)") == ["optimizer=adam", "optimizer=sgd"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("lr=1e-3", r"no option lr\. Did you mean optimizer\.lr\? --help"),
        ("+lr=1e-3", r"Nothing reads lr.*Did you mean optimizer\.lr\?"),
        ("++batch_size=3", r"Did you mean data\.batch_size"),
        ("+monitor.patience=3", "Nothing reads monitor.patience"),
        ("+callbacks.early_stopping.patience=3", "Nothing reads"),
        ("scheduler=none +scheduler.gamma=0.5", "Nothing reads"),
        ("+optimizer.lr=0.5", "without the plus"),
        ("model.depth=3", r"write \+model\.depth=VALUE"),
    ],
)
def test_a_key_that_nothing_reads_is_refused(arguments, advice):
    with pytest.raises(UsageError, match=advice):
        resolved(*arguments.split())


def test_an_added_key_may_feed_another_or_replace_an_argument_of_a_replaced_class():
    assert resolved("+lr=0.5", "optimizer.lr=${lr}")["optimizer"]["lr"] == 0.5
    assert resolved("model._target_=my.Model", "+model.sigma=3")["model"] == {"_target_": "my.Model", "sigma": 3}


@pytest.mark.parametrize("arguments", [["train"], ["eval"], ["train", "logger=[wandb,tensorboard]", "optimizer=sgd"]])
def test_help_explains_each_option(arguments, capsys):
    with pytest.raises(SystemExit):
        options.parse(arguments[0], [*arguments[1:], "--help"])
    lines = capsys.readouterr().out.rpartition("options:\n")[2].splitlines()
    settable = [line for line in lines if ": " in line and not line.lstrip().startswith("_")]
    assert len(settable) > 20
    assert [line for line in settable if "  # " not in line] == []
