import os

import pytest
import yaml
from harness import Job, train
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from subjects import TOY, layout

from lockstep import UsageError
from lockstep.config import command_line, overrides, settings
from lockstep.run import cli


def resolved(*arguments):
    return settings.resolve(command_line.parse("train", list(arguments)).compose())


def test_hydras_environment_and_interpolations_work_in_a_run(tmp_path):
    (tmp_path / "configs" / "debug").mkdir(parents=True)
    (tmp_path / "configs" / "debug" / "notes.yaml").write_text(
        "# @package _global_\nout: ${hydra:runtime.output_dir}/x\ncwd: ${hydra:runtime.cwd}\nset: ${oc.env:COLOUR,none}"
    )
    hydra = ("output_dir=runs/${seed}", "+hydra.job.env_set.COLOUR=red", "name=acorn")
    train(*TOY, "trainer.max_steps=1", "debug=notes", *hydra, cwd=tmp_path).succeeds()
    config = yaml.safe_load((tmp_path / "runs" / "0" / "config.yaml").read_text())
    assert [config[key] for key in ("out", "cwd", "set", "name")] == [
        "${output_dir}/x",
        str(tmp_path),
        "red",
        "acorn",
    ]


def test_a_run_resolves_its_config_once_and_its_code_finds_the_folder_in_hydra(tmp_path):
    def script(arguments):
        def count():
            with open("calls", "a") as file:
                file.write("x")
            return 7

        def stages(run):
            assert run.config["seed"] == 7
            assert HydraConfig.get().runtime.output_dir == str(run.folder.resolve())

        OmegaConf.register_new_resolver("count", count)
        return cli.train(arguments, stages=stages)

    Job(script, *TOY, *layout("ddp2"), "seed=${count:}", cwd=tmp_path).succeeds()
    assert (tmp_path / "calls").read_text() == "x"


def test_a_value_that_takes_the_folders_name_apart_is_refused():
    OmegaConf.register_new_resolver("basename", os.path.basename, replace=True)
    with pytest.raises(UsageError, match="name is computed from output_dir"):
        resolved("name=${basename:${output_dir}}")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("hydra.run.dir=a", "output_dir=DIR"),
        ("hydra.job.name=a", "name=NAME"),
        ("output_dir=${hydra:runtime.output_dir}", "output_dir is the run folder"),
        ("hydra.job.chdir=true", "hydra.job.chdir is not supported"),
        ("hydra.verbose=true", "hydra.verbose is not supported"),
        ("hydra/job_logging=stdout", "hydra.job_logging.* is not supported"),
        ("hydra/job_logging=colorlog", "hydra.job_logging is not supported"),
        ("+hydra.callbacks.mine._target_=my.Callback", "hydra.callbacks.* is not supported"),
        ("hydra/launcher=submitit_local", "Add -m"),
        ("parallel_trials=2", "Add -m"),
        ("-m hydra.sweep.dir=a", "output_dir"),
        ("-m hydra.sweep.subdir=a", "output_dir"),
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
    assert overrides.values_of("optimizer=glob(*,exclude=adamw)") == ["optimizer=adam", "optimizer=sgd"]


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
        command_line.parse(arguments[0], [*arguments[1:], "--help"])
    lines = capsys.readouterr().out.rpartition("options:\n")[2].splitlines()
    settable = [line for line in lines if ": " in line and not line.lstrip().startswith("_")]
    assert len(settable) > 20
    assert [line for line in settable if "  # " not in line] == []
