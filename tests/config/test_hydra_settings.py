import pytest
import yaml
from harness import train
from subjects import TOY

from lockstep import UsageError
from lockstep.config import options, settings


def resolved(*arguments):
    return settings.resolve(options.parse("train", list(arguments)).compose())


def test_hydras_folder_environment_and_interpolations_work_in_a_run(tmp_path):
    notes = ("+out=${hydra:runtime.output_dir}/x", "+cwd=${hydra:runtime.cwd}", "+set=${oc.env:COLOUR,none}")
    hydra = ("hydra.run.dir=runs/${seed}", "+hydra.job.env_set.COLOUR=red", "hydra.job.name=acorn")
    train(*TOY, "trainer.max_steps=1", *notes, *hydra, cwd=tmp_path).succeeds()
    config = yaml.safe_load((tmp_path / "runs" / "0" / "config.yaml").read_text())
    assert [config[key] for key in ("out", "cwd", "set", "name")] == [
        f"{tmp_path}/runs/0/x",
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


def test_a_plus_still_works_on_a_key_that_the_config_has_gained():
    assert resolved("+data.drop_last=true")["data"]["drop_last"] is True
