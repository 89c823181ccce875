"""The commands. Nothing heavy is imported until the options are known to be good."""

import os
import sys
from collections.abc import Callable
from functools import wraps

from omegaconf import DictConfig

from lockstep.config import hydra_settings, options, probe, settings
from lockstep.messages import UsageError

USAGE = """usage: lockstep COMMAND [options]

  train    train a model, then test its best checkpoint
  eval     evaluate a checkpoint and write its predictions
  verify   check that an experiment computes the same on one device, dp and ddp
  export   write a model as an ONNX or torch.export file
  new      start a project of your own

`lockstep COMMAND --help` says more."""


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
    request = options.parse("train", arguments)
    config = request.compose(check=False)
    if hydra_settings.is_sweep(config):
        from lockstep.run.sweep import sweep

        return sweep(request, config)
    probe.choose_for_configs([_prepare(config)])
    from lockstep.run import training, workers

    return workers.run(training.train, config)


@_command
def evaluate(arguments: list[str]) -> int:
    request = options.parse("eval", arguments)
    config = request.compose(check=False)
    own = _prepare(config)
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
    from lockstep.run.export import export as run_export

    return run_export(arguments)


@_command
def new(arguments: list[str]) -> int:
    from lockstep.run import scaffold

    return scaffold.new(arguments)


def main() -> int:
    commands = {"train": train, "eval": evaluate, "verify": verify, "export": export, "new": new}
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name in commands:
        return commands[name](sys.argv[2:])
    asked = name in ("-h", "--help")
    print(
        USAGE if asked or not name else f"Error: there is no command {name!r}.\n\n{USAGE}",
        file=sys.stdout if asked else sys.stderr,
    )
    return 0 if asked else 2
