"""What happens around the stages of train.py, in each worker: the folder, resuming, and the closing words."""

from pathlib import Path

from omegaconf import DictConfig

from lockstep import launch, notice
from lockstep.config import settings
from lockstep.launch import WorkerSpec
from lockstep.run import elastic, opening, resuming, same_settings, workers
from lockstep.run.base import Run
from lockstep.run.scripts import Stages
from lockstep.run.training import Training
from lockstep.run_folder import folder, provenance
from lockstep.run_folder.plain import Config
from lockstep.run_folder.record import RunRecord


def usual_stages(run: Training) -> None:
    """The stages of the shipped train.py, for a command that is given none."""
    data = run.load_data()
    model = run.build_model()
    if not run.is_resuming:
        run.load_starting_weights(model)
    trainer = run.build_trainer(run.build_callbacks(), run.build_loggers())
    run.fit(trainer, model, data)
    run.test(trainer, model, data)


def start(composed: DictConfig, resolved: Config, stages: Stages) -> int:
    """Start the workers of one run, and return its exit status."""
    return workers.run(lambda spec: train(composed, resolved, stages, spec), resolved)


def train(composed: DictConfig, resolved: Config, stages: Stages, spec: WorkerSpec) -> None:
    """What each worker does. `resolved` is what `settings.resolve` made of `composed`."""
    earlier_folder = elastic.earlier_folder(spec) or workers.folder_before_restart()
    if earlier_folder:
        resolved = resolved | {"output_dir": earlier_folder, "resume": True}
    is_trial = bool(resolved.get("sweep"))  # the sweep reports on its trials
    with opening.run_folder(composed, resolved, spec) as path:
        workers.restart_in(path)
        elastic.remember(path, spec)
        try:
            with launch.stopping_together():
                run = _train_in(path, composed, resolved, stages, spec)
        except launch.Interrupted:
            if not is_trial:
                _say_how_to_resume(path)
            raise
        if not is_trial:
            run.show_results()


def _train_in(path: str, composed: DictConfig, resolved: Config, stages: Stages, spec: WorkerSpec) -> Run:
    resume = resuming.find_checkpoint(resolved, Path(path), same_settings.options_of_stages(composed))
    config = settings.in_folder(resolved, path)
    if resume and resuming.is_finished(resolved, resume):
        finished = Run(config, spec)
        finished.results = folder.read_metrics(Path(path))
        return finished
    for_rerun = {"interpolations": settings.interpolations(composed), "stages": stages.name}
    record = RunRecord(Path(path), settings.stored_form(resolved), spec, for_rerun)
    run = Training(config, spec, record, resume)
    del resume  # so that the run can let go of the checkpoint
    run.carry_out(stages.function or usual_stages)
    return run


def _say_how_to_resume(path: str) -> None:
    when = "" if Path(path, "checkpoints", "last.ckpt").is_file() else ", before the first checkpoint"
    notice(f"Stopped by a signal{when}. To resume:\n  {provenance.resume_command(path)}")
