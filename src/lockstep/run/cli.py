"""The commands. They import nothing heavy until the options are known to be good."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec

from omegaconf import DictConfig

from lockstep import UsageError, search_paths
from lockstep.config import command_line, hydra_settings, lightning_spelling, settings, validation
from lockstep.config.request import Request
from lockstep.run import scripts
from lockstep.run_folder.plain import Config

if TYPE_CHECKING:
    from lockstep.run.evaluation import Evaluation
    from lockstep.run.training import Training

__all__ = ["evaluate", "main", "train"]

Options = ParamSpec("Options")

USAGE = """usage: lockstep COMMAND [options]

  train    train a model, then test its best checkpoint
  eval     evaluate a checkpoint and write its predictions
  rerun    repeat a run, or a sweep's trial, in a new folder
  compare  show how runs differ, with their metrics and curves
  verify   check that an experiment computes the same on one device, dp and ddp
  export   write a model as an ONNX or torch.export file, or as a Hugging Face folder
  new      start a project of your own

`lockstep COMMAND --help` says more. `lockstep --version` prints the version."""
RERUN_HELP = """The options are those of `lockstep train`, and `lockstep rerun RUN --help` shows their stored values.
trust=[PACKAGE] names further packages whose code the run's config may call."""


def _command(run: Callable[Options, int]) -> Callable[Options, int]:
    """Make a command end with a short message and an exit status on bad input."""

    @wraps(run)
    def guarded(*args: Options.args, **kwargs: Options.kwargs) -> int:
        try:
            return run(*args, **kwargs)
        except UsageError as error:
            print(f"Error: {error}", file=sys.stderr)
            if "TORCHELASTIC_RUN_ID" in os.environ:  # or the other nodes would wait for this one
                from lockstep.launch import announce_refusal

                announce_refusal(error)
            return 2
        except BrokenPipeError:  # as in `--help | head`
            os._exit(1)
        except KeyboardInterrupt:
            return 130

    return guarded


@_command
def train(arguments: list[str] | None = None, *, stages: "Callable[[Training], None] | None" = None) -> int:
    """Run train.py's command line with these stages, or else the usual ones, and return the exit status."""
    request = command_line.parse("train", sys.argv[1:] if arguments is None else arguments)
    return _train(request, request.compose(), scripts.named(stages))


@_command
def evaluate(arguments: list[str] | None = None, *, stages: "Callable[[Evaluation], None] | None" = None) -> int:
    """Run eval.py's command line with these stages, or else the usual ones, and return the exit status."""
    request = command_line.parse("eval", sys.argv[1:] if arguments is None else arguments)
    return _evaluate(request, scripts.named(stages))


def main() -> int:
    """Run the `lockstep` command, and return the exit status."""
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name in _COMMANDS:
        return _COMMANDS[name](sys.argv[2:])
    if name == "--version":
        print(f"lockstep {version('lockstep-lightning')}")
        return 0
    if name in ("-h", "--help"):
        print(USAGE)
        return 0
    if name:
        print(f"Error: there is no command {name!r}.\n", file=sys.stderr)
    print(USAGE, file=sys.stderr)
    return 2


def _resolve_single_run(composed: DictConfig) -> Config:
    if hydra_settings.is_sweep(composed):
        raise UsageError("Only training can sweep. Leave out hparams_search and hydra.mode.")
    resolved = settings.resolve(composed)
    validation.check(resolved)
    return resolved


def _train(request: Request, composed: DictConfig, stages: scripts.Stages, resolved: Config | None = None) -> int:
    if hydra_settings.is_sweep(composed):
        from lockstep.run.sweeps.command import sweep

        return sweep(request, composed, stages)
    resolved = resolved or _resolve_single_run(composed)
    lightning_spelling.choose_for_configs([resolved])
    from lockstep.run import train_command

    return train_command.start(composed, resolved, stages)


def _evaluate(request: Request, stages: scripts.Stages) -> int:
    composed = request.compose()
    resolved = _resolve_single_run(composed)
    search_paths.make_code_importable(resolved["trust"])
    lightning_spelling.choose_for_checkpoint(resolved["ckpt_path"], resolved["trust"])
    from lockstep.run import evaluation

    return evaluation.start(composed, resolved, request, stages)


# The commands of `lockstep`. Its train and eval run the stages of the project's scripts, if those have any.


@_command
def train_project(arguments: list[str]) -> int:
    request = command_line.parse("train", arguments)
    return _train(request, request.compose(), scripts.of_project("train.py"))


@_command
def evaluate_project(arguments: list[str]) -> int:
    request = command_line.parse("eval", arguments)
    return _evaluate(request, scripts.of_project("eval.py"))


@_command
def rerun(arguments: list[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        if "-h" in arguments or "--help" in arguments:
            print(command_line.SUMMARIES["rerun"], RERUN_HELP, sep="\n\n")
            return 0
        raise UsageError("Name the run's folder first: lockstep rerun RUN [KEY=VALUE ...].")
    from lockstep.run.rerun import StoredRun, take_trust

    request, flags = command_line.read("rerun", arguments[1:])
    run = StoredRun(Path(arguments[0]).expanduser())
    trusted = take_trust(request)
    run.register_config(request.overrides)
    command_line.answer(request, flags)
    composed = request.compose()
    resolved = settings.resolve(composed)
    validation.check(resolved)
    run.check_trusted(resolved, request.overrides, trusted)
    stages = run.stages()
    run.say_what_differs(resolved)
    return _train(request, composed, stages, resolved)


@_command
def compare(arguments: list[str]) -> int:
    from lockstep.run.compare import compare as compare_runs

    return compare_runs(arguments)


@_command
def verify(arguments: list[str]) -> int:
    resolved = _resolve_single_run(command_line.parse("verify", arguments).compose())
    lightning_spelling.choose_for_configs([resolved])
    from lockstep.run.verifying import verify_experiment

    return verify_experiment(settings.in_asked_folder(resolved))


@_command
def export(arguments: list[str]) -> int:
    from lockstep.run.export.command import export as export_model

    return export_model(arguments)


@_command
def new(arguments: list[str]) -> int:
    from lockstep.run import scaffold

    return scaffold.new(arguments)


_COMMANDS = {
    "train": train_project,
    "eval": evaluate_project,
    "rerun": rerun,
    "compare": compare,
    "verify": verify,
    "export": export,
    "new": new,
}
