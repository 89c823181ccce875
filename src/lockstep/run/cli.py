"""The commands. Nothing heavy is imported until the options are known to be good."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from pathlib import Path

from omegaconf import DictConfig

from lockstep import search_paths
from lockstep.config import hydra_settings, options, probe, settings
from lockstep.messages import UsageError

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


def _command(run: Callable[[list[str]], int]) -> Callable[..., int]:
    @wraps(run)
    def guarded(arguments: list[str] | None = None) -> int:
        try:
            return run(sys.argv[1:] if arguments is None else arguments)
        except UsageError as error:
            print(f"Error: {error}", file=sys.stderr)
            if "TORCHELASTIC_RUN_ID" in os.environ:
                from lockstep.distributed.rendezvous import announce_refusal

                announce_refusal(error)
            return 2
        except BrokenPipeError:  # as in `--help | head`
            os._exit(1)
        except KeyboardInterrupt:
            return 130

    return guarded


def _prepare(config: DictConfig) -> settings.Config:
    """Check the config of a single run, and set the environment that it asks for."""
    if hydra_settings.is_sweep(config):
        raise UsageError("Only training can sweep. Leave out hparams_search and hydra.mode.")
    resolved = settings.resolve(config)
    settings.check(resolved)
    hydra_settings.set_environment(config)
    return resolved


@_command
def train(arguments: list[str]) -> int:
    return _train(options.parse("train", arguments))


def _train(request: options.Request) -> int:
    config = request.compose(check=False)
    if hydra_settings.is_sweep(config):
        from lockstep.run.sweeps.command import sweep

        return sweep(request, config)
    probe.choose_for_configs([_prepare(config)])
    from lockstep.run import training, workers

    return workers.run(training.train, config)


@_command
def rerun(arguments: list[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        if {"-h", "--help"} & set(arguments):
            print(options.SUMMARIES["rerun"], RERUN_HELP, sep="\n\n")
            return 0
        raise UsageError("Name the run's folder first: lockstep rerun RUN [KEY=VALUE ...].")
    from lockstep.run import rerun

    run = Path(arguments[0]).expanduser()
    request, flags = options.read("rerun", arguments[1:])
    stored, trusted = rerun.read(run), rerun.take_trust(request)
    rerun.register(run, stored, request.overrides)
    options.answer(request, flags)
    config = settings.resolve(request.compose())
    rerun.check(stored, config, request.overrides, trusted)
    rerun.say_what_differs(run, config)
    return _train(request)


@_command
def compare(arguments: list[str]) -> int:
    from lockstep.run.compare import compare as run_compare

    return run_compare(arguments)


@_command
def evaluate(arguments: list[str]) -> int:
    request = options.parse("eval", arguments)
    config = request.compose(check=False)
    own = _prepare(config)
    search_paths.make_code_importable(own["trust"])
    probe.choose_for_checkpoint(own["ckpt_path"], own["trust"])
    from lockstep.run import evaluation, workers

    return workers.run(lambda config, spec: evaluation.evaluate(config, spec, request), config)


@_command
def verify(arguments: list[str]) -> int:
    config = options.parse("verify", arguments).compose(check=False)
    probe.choose_for_configs([_prepare(config)])
    from lockstep.run.verifying import verify_experiment

    return verify_experiment(config)


@_command
def export(arguments: list[str]) -> int:
    from lockstep.run.export.command import export as run_export

    return run_export(arguments)


@_command
def new(arguments: list[str]) -> int:
    from lockstep.run import scaffold

    return scaffold.new(arguments)


def main() -> int:
    commands = {command.__name__: command for command in (train, rerun, compare, verify, export, new)}
    commands["eval"] = evaluate
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name in commands:
        return commands[name](sys.argv[2:])
    if name == "--version":
        print(f"lockstep {version('lockstep-lightning')}")
        return 0
    asked = name in ("-h", "--help")
    print(
        USAGE if asked or not name else f"Error: there is no command {name!r}.\n\n{USAGE}",
        file=sys.stdout if asked else sys.stderr,
    )
    return 0 if asked else 2
