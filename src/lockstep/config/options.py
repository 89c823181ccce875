"""From the command line to a config, through Hydra."""

import argparse
import re
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import yaml
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.utils import setup_globals
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from lockstep import extras, search_paths
from lockstep.config import added_keys, hydra_settings, manual, settings
from lockstep.messages import UsageError
from lockstep.run_folder import migration

SUMMARIES = {
    "train": "Train a model, then test its best checkpoint.\n\n  experiment=vae strategy=ddp trainer.gpus=2 data=mnist",
    "eval": "Evaluate a checkpoint and write its predictions.\n\n  ckpt_path=RUN/checkpoints/best.ckpt data.path=NEW",
    "verify": "Check that an experiment computes the same on one device, dp and ddp.\n\n  experiment=vae",
    "rerun": "Repeat a run, or a sweep's trial, in a new folder.\n\n  lockstep rerun RUN seed=1 trainer.gpus=2",
}
MOST_VALUES = 10_000  # of one key in a sweep, and of a whole grid
# Null unless the user asks. A data module that cannot honour one is then refused.
OPTIONAL_DATA_KEYS = ("drop_last", "folds", "fold")
SHARED_DATA_KEYS = ("batch_size", "shards", "num_workers", "split_seed", *OPTIONAL_DATA_KEYS)
# The sections whose `_target_` may be replaced on the command line, and the keys that each then keeps.
_REPLACEABLE = {"model": (), "data": SHARED_DATA_KEYS, "hparams_search.sampler": ("seed",), "hparams_search.pruner": ()}
_NEED_NO_PLUS = ("scheduler.interval=", "optimizer.parts.")  # any scheduler or optimizer takes these


@dataclass
class Request:
    """What the command line asks for."""

    config_name: str
    overrides: list[str]
    multirun: bool = False

    @property
    def on_stored_config(self) -> list[str]:
        """The overrides that eval applies to the config in the checkpoint, once that is read."""
        stored = self.config_name == "eval"
        return [each for each in self.overrides if stored and key_of(each).split(".")[0] in ("data", "model")]

    def compose(self, check: bool = True) -> DictConfig:
        """For a sweep, the config with the first of each key's values."""
        overrides = _with_pluses([_first(each) for each in self.overrides if each not in self.on_stored_config])
        if any(each.startswith("hydra/launcher=submitit") for each in overrides):
            extras.require("submitit", "submitit", purpose="Hydra's submitit launcher")
        try:
            folders = [each for each in overrides if each.lstrip("+").startswith("output_dir=")]
            others = [each for each in overrides if each not in folders]
            config = new_hydra().compose_config(self.config_name, others, RunMode.RUN, from_shell=False)
            _untie_from_folder(config)  # while output_dir is still the one that the files name
            for each in folders:
                config.output_dir = value_of(each)
            added = [key_of(each) for each in others if re.match(r"\++[\w.]+=", each)]
            added_keys.check(config, [key for key in added if key not in groups()])
            if self.multirun:
                config.hydra.mode = RunMode.MULTIRUN
            with open_dict(config):
                hydra_settings.honour(config, _hydras_defaults(), [key_of(each) for each in overrides])
                _drop_arguments_of_replaced_classes(config, overrides)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise UsageError(self._explain(error)) from error
        if not hydra_settings.is_sweep(config):
            for each in filter(is_swept, self.overrides):
                raise UsageError(
                    f"{each} holds several values. Add -m to sweep over them, or write key=[a,b] for a list."
                )
        if check:
            settings.check(settings.resolve(config))
        return config

    def _explain(self, error: Exception) -> str:
        text = str(error).split("\nConfig search path")[0].strip()
        if isinstance(error, MissingConfigException) and "hydra/sweeper" in str(error.missing_cfg_file):
            return f"Hydra's sweeper plugins are not used. {hydra_settings.USE_OUR_SEARCH}"
        if isinstance(error, MissingConfigException) and "_logging/" in str(error.missing_cfg_file):
            return f"{error.missing_cfg_file} is not used: Lockstep prints its own messages. Leave it out."
        if isinstance(error, MissingConfigException) and error.options:
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            return f"There is no {group} {name!r}. Choose from: {', '.join(error.options)}."
        return (isinstance(error, ConfigCompositionException) and self._wrong_key()) or text

    def _wrong_key(self) -> str | None:
        """Finds the override that lacks a plus, or has one too many, by a config with only the groups chosen."""
        overrides = _with_pluses([each for each in self.overrides if each not in self.on_stored_config])
        chosen = [each for each in overrides if key_of(each) in groups() or re.search("[/@]", key_of(each))]
        if chosen == overrides:
            return None
        known = settings.flatten(OmegaConf.to_container(Request(self.config_name, chosen, True).compose(False)))
        for each in (each for each in overrides if each not in chosen):
            key = key_of(each)
            if each.startswith(f"+{key}") and known.get(key) is not None:
                return f"The config has {key} already, so write it without the plus."
            if each.startswith("+"):
                known[key] = None
            elif key.startswith("hydra.sweeper.") and key not in known:
                return f"There is no option {key}. {hydra_settings.USE_OUR_SEARCH}"
            elif key.startswith("hparams_search.") and "hparams_search" not in map(key_of, chosen):
                return f"{key} is an option of a search. Add hparams_search=optuna."
            elif not any(f"{name}.".startswith(f"{key}.") for name in known):
                section, hint = key.rpartition(".")[0], added_keys.suggestion(key, [*known, *groups()])
                if section in ("trainer", "model", "data") or f"{section}._target_" in known:
                    hint += f" To add an argument, write +{key}=VALUE."
                return f"There is no option {key}.{hint} --help lists them."
        return None


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def root_of(override: str) -> str:
    """The top-level key or the group."""
    return re.split("[./@]", key_of(override))[0]


def value_of(override: str) -> Any:
    if is_swept(override):
        raise UsageError(f"{override} holds several values. Write key=[a,b] for a list, or key=\"'a,b'\" for text.")
    return parsed(override).value()


def parsed(override: str) -> Override:
    # Only `glob` needs the configs, to list a group's choices.
    loader = new_hydra().config_loader if "glob(" in override else None
    return OverridesParser.create(loader).parse_overrides([override])[0]


def is_swept(override: str) -> bool:
    return parsed(override).is_sweep_override()


def values_of(override: str) -> list[str]:
    """An override for each value of a sweep, or for both ends of an interval."""
    sweep: Any = parsed(override)
    if not sweep.is_sweep_override():
        return [override]
    ends = (sweep.value().start, sweep.value().end) if sweep.is_interval_sweep() else None
    values = [*islice(ends or sweep.sweep_string_iterator(), MOST_VALUES + 1)]
    if not 0 < len(values) <= MOST_VALUES:
        raise UsageError(f"{override} must hold 1 to {MOST_VALUES:,} values. A search takes int(interval(LOW,HIGH)).")
    return [f"{sweep.get_key_element()}={value}" for value in values]


def _first(override: str) -> str:
    if root_of(override) in settings.COMMAND_KEYS and is_swept(override):
        raise UsageError(f"{key_of(override)} steers the whole sweep, so it takes one value, not {override}.")
    return values_of(override)[0]


def read(command: str, arguments: list[str]) -> tuple[Request, argparse.Namespace]:
    """The request, and the flags that only print."""
    parser = argparse.ArgumentParser(add_help=False, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.description = SUMMARIES[command]
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="choose from a group, or set an option")
    parser.add_argument("-h", "--help", action="store_true", help="show this, with the groups and the options")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config and exit")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in the interpolations")
    if command in ("train", "rerun"):
        parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as seed=1,2,3")
    given = parser.parse_intermixed_args(arguments)
    given.usage = parser.format_help()
    name = "train" if command == "verify" else command
    request = Request(name, [*map(quoted, given.overrides)], getattr(given, "multirun", False))
    typed = {key_of(each): each for each in request.overrides}
    if command == "eval":
        search_paths.distrust(str(value_of(typed["ckpt_path"])) if "ckpt_path" in typed else None, beside=True)
    elif command == "rerun" or "ckpt_path" in typed:
        search_paths.distrust()
    search_paths.make_code_importable()
    return request, given


def answer(request: Request, flags: argparse.Namespace) -> None:
    """Exits after --help or --cfg."""
    if flags.help:
        listed = "\n".join(f"  {group}: {', '.join(names)}" for group, names in groups().items())
        folders = "\n".join(f"  {folder}" for folder in search_paths.config_folders())
        options = manual.explained(request.compose(check=False), "eval" if request.config_name == "eval" else "train")
        print(f"{flags.usage}\nconfig folders:\n{folders}\n\ngroups:\n{listed}\n\noptions:\n{options}")
        raise SystemExit(0)
    if flags.cfg:
        config = request.compose(check=False)
        job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        print(yaml.safe_dump(settings.resolve(config), sort_keys=False) if flags.resolve else OmegaConf.to_yaml(job))
        raise SystemExit(0)


def parse(command: str, arguments: list[str]) -> Request:
    request, flags = read(command, arguments)
    answer(request, flags)
    return request


def quoted(override: str) -> str:
    """Hydra's grammar has no place for `Häuser.csv` or `price (USD)`, so such values are quoted for the user."""
    key, equals, value = override.partition("=")
    for attempt in (override, f"{key}{equals}{QuotedString(value, Quote.single).with_quotes()}"):
        try:
            OverridesParser.create().parse_override(attempt)
            return attempt
        except HydraException:
            continue
    raise UsageError(f"Cannot read the option {override!r}. Write KEY=VALUE, as in trainer.max_epochs=5.")


def _with_pluses(overrides: list[str]) -> list[str]:
    """Hydra wants a plus exactly when the config lacks the key, and it still sees a replaced class's arguments."""
    keys = [key_of(each) for each in overrides]
    replaced = tuple(f"+{section}." for section in _REPLACEABLE if f"{section}._target_" in keys)
    return [f"++{each.lstrip('+')}" if each.startswith((*_NEED_NO_PLUS, *replaced)) else each for each in overrides]


def new_hydra() -> Hydra:
    setup_globals()
    first, *others = search_paths.config_folders()
    search_path = create_config_search_path(f"file://{first}")
    for folder in others:
        search_path.prepend("lockstep", f"file://{folder}", SearchPathQuery(provider="schema"))
    GlobalHydra.instance().clear()
    return Hydra.create_main_hydra2("lockstep", search_path)


@cache
def _hydras_defaults() -> DictConfig:
    return new_hydra().compose_config(None, [], RunMode.RUN).hydra


def groups() -> dict[str, list[str]]:
    groups: dict[str, set[str]] = {}
    for path in (path for folder in search_paths.config_folders() for path in folder.glob("*/*.yaml")):
        groups.setdefault(path.parent.name, set()).add(path.stem)
    return {group: sorted(names) for group, names in sorted(groups.items())}


def _untie_from_folder(config: DictConfig) -> None:
    """An experiment may be a copy of some run's config.yaml."""
    plain: Any = OmegaConf.to_container(config)
    before = settings.flatten(plain)
    migration.upgrade_config(plain)
    with open_dict(config):
        for key in config.keys() - plain.keys():
            del config[key]
    for key, value in settings.flatten(plain).items():
        if isinstance(value, str) and value != before[key]:
            OmegaConf.update(config, key, value)


def _drop_arguments_of_replaced_classes(config: Any, overrides: list[str]) -> None:
    """With `model._target_=my.Model`, the experiment's arguments and pictures belong to another class."""
    keys = [key_of(each) for each in overrides]
    for section, shared in _REPLACEABLE.items():
        if f"{section}._target_" in keys and (node := OmegaConf.select(config, section)):
            for name in [name for name in node if name not in shared]:
                if not any(f"{key}.".startswith(f"{section}.{name}.") for key in keys):
                    del node[name]
    if "model._target_" in keys and not any(key.startswith("callbacks.pictures") for key in keys):
        config.callbacks.pop("pictures", None)
