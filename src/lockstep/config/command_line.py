"""Reads the command line of train, eval, verify and rerun, and answers --help and --cfg."""

import argparse
from typing import NamedTuple

import yaml
from omegaconf import OmegaConf

from lockstep import search_paths
from lockstep.config import config_files, help_text, settings
from lockstep.config.overrides import key_of, quoted, value_of
from lockstep.config.request import Request

SUMMARIES = {
    "train": "Train a model, then test its best checkpoint.\n\n  experiment=vae strategy=ddp trainer.gpus=2 data=mnist",
    "eval": "Evaluate a checkpoint and write its predictions.\n\n  ckpt_path=RUN/checkpoints/best.ckpt data.path=NEW",
    "verify": "Check that an experiment computes the same on one device, dp and ddp.\n\n  experiment=vae",
    "rerun": "Repeat a run, or a sweep's trial, in a new folder.\n\n  lockstep rerun RUN seed=1 trainer.gpus=2",
}


class Flags(NamedTuple):
    """The flags that only print something."""

    help: str | None  # the usage text, if --help was given
    cfg: bool
    resolve: bool


def parse(command: str, arguments: list[str]) -> Request:
    """Return what the command line asks for, or exit after --help or --cfg."""
    request, flags = read(command, arguments)
    answer(request, flags)
    return request


def read(command: str, arguments: list[str]) -> tuple[Request, Flags]:
    """Split the command line into the request and the flags, and make the project's code importable."""
    parser = _parser(command)
    given = parser.parse_intermixed_args(arguments)
    overrides = [quoted(each) for each in given.overrides]
    _find_project(command, overrides)
    config_name = "train" if command == "verify" else command
    request = Request(config_name, overrides, given.multirun)
    usage = parser.format_help() if given.help else None
    return request, Flags(usage, bool(given.cfg), given.resolve)


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.description = SUMMARIES[command]
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="choose from a group, or set an option")
    parser.add_argument("-h", "--help", action="store_true", help="show this, with the groups and the options")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config and exit")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in the interpolations")
    parser.set_defaults(multirun=False)
    if command in ("train", "rerun"):
        parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as seed=1,2,3")
    return parser


def _find_project(command: str, overrides: list[str]) -> None:
    """A command that reads a stored run may have been started inside that run's folder, which is no project."""
    checkpoint = {key_of(each): each for each in overrides}.get("ckpt_path")
    if command == "eval" and checkpoint:
        search_paths.distrust(str(value_of(checkpoint)), beside=True)
    elif command in ("eval", "rerun") or checkpoint:
        search_paths.distrust()
    search_paths.make_code_importable()


def answer(request: Request, flags: Flags) -> None:
    """Print what --help or --cfg asks for, and exit. Without them, do nothing."""
    if flags.help:
        folders = "\n".join(f"  {folder}" for folder in search_paths.config_folders())
        groups = "\n".join(f"  {group}: {', '.join(names)}" for group, names in config_files.groups().items())
        primary = "eval" if request.config_name == "eval" else "train"
        options = help_text.explained(request.compose(), primary)
        print(f"{flags.help}\nconfig folders:\n{folders}\n\ngroups:\n{groups}\n\noptions:\n{options}")
    elif flags.cfg and flags.resolve:
        print(yaml.safe_dump(settings.in_asked_folder(settings.resolve(request.compose())), sort_keys=False))
    elif flags.cfg:
        print(OmegaConf.to_yaml(settings.without(request.compose(), ["hydra"])))
    else:
        return
    raise SystemExit(0)
