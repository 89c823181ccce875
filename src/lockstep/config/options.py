"""From the command line to a config, through Hydra."""

import argparse
import difflib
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
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from lockstep import extras, search_paths
from lockstep.config import hydra_settings, settings
from lockstep.messages import UsageError

SUMMARIES = {
    "train": "Train a model, then test its best checkpoint.\n\n  experiment=vae strategy=ddp trainer.gpus=2 data=mnist",
    "eval": "Evaluate a checkpoint and write its predictions.\n\n  ckpt_path=RUN/checkpoints/best.ckpt data.path=NEW",
    "verify": "Check that an experiment computes the same on one device, dp and ddp.\n\n  experiment=vae",
}
MOST_VALUES = 10_000  # of one key in a sweep, and of a whole grid
# Null unless the user asks. A data module that cannot honour one is then refused.
OPTIONAL_DATA_KEYS = ("drop_last", "folds", "fold")
SHARED_DATA_KEYS = ("batch_size", "shards", "num_workers", "split_seed", *OPTIONAL_DATA_KEYS)
# Lockstep's options that a config need not list, such as a project's own train.yaml.
_NEED_NO_PLUS = (
    *("strict=", "rehearse=", "parallel_trials=", "trainer.sync_batchnorm=", "scheduler.interval=", "optimizer.parts."),
    *(f"data.{key}=" for key in OPTIONAL_DATA_KEYS),
)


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
        overrides = [_add_or_set(_first(each)) for each in self.overrides if each not in self.on_stored_config]
        if any(each.startswith("hydra/launcher=submitit") for each in overrides):
            extras.require("submitit", "submitit", purpose="Hydra's submitit launcher")
        try:
            config = new_hydra().compose_config(self.config_name, overrides, RunMode.RUN, from_shell=False)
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
        if found := re.match(r"Could not override '([^']+)'", text):
            if found[1].startswith("hydra.sweeper."):
                return f"There is no option {found[1]}. {hydra_settings.USE_OUR_SEARCH}"
            if found[1].startswith("hparams_search.") and "hparams_search" not in map(key_of, self.overrides):
                return f"{found[1]} is an option of a search. Add hparams_search=optuna."
            groups = [each for each in self.overrides if key_of(each) in {*_groups(), "hydra/launcher"} - {found[1]}]
            known = settings.flatten(OmegaConf.to_container(Request(self.config_name, groups, True).compose(False)))
            close = difflib.get_close_matches(found[1], [*known, *_groups()], 1)
            hint = f" Did you mean {close[0]}?" if close and close[0] != found[1] else ""
            return f"There is no option {found[1]}.{hint} To add one, write +{found[1]}=VALUE. --help lists them."
        return text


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


def parse(command: str, arguments: list[str]) -> Request:
    parser = argparse.ArgumentParser(add_help=False, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.description = SUMMARIES[command]
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="choose from a group, or set an option")
    parser.add_argument("-h", "--help", action="store_true", help="show this, with the groups and the options")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config and exit")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in the interpolations")
    if command == "train":
        parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as seed=1,2,3")
    given = parser.parse_intermixed_args(arguments)
    search_paths.make_code_importable()
    request = Request(
        "eval" if command == "eval" else "train", [*map(quoted, given.overrides)], getattr(given, "multirun", False)
    )
    if given.help or given.cfg:
        config = request.compose(check=False)
        if given.help:
            groups = "\n".join(f"  {group}: {', '.join(names)}" for group, names in _groups().items())
            folders = "\n".join(f"  {folder}" for folder in search_paths.config_folders())
            print(f"{parser.format_help()}\nconfig folders:\n{folders}\n\ngroups:\n{groups}\n\nconfig:")
        job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        print(yaml.safe_dump(settings.resolve(config), sort_keys=False) if given.resolve else OmegaConf.to_yaml(job))
        raise SystemExit(0)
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


def _add_or_set(override: str) -> str:
    """Hydra wants a plus exactly when the config lacks the key, which differs by release and by project."""
    if override.startswith(_NEED_NO_PLUS):
        return f"++{override}"
    is_new_key = re.match(r"\+[\w.]+=(?![{\[])", override) and key_of(override) not in _groups()
    return f"+{override}" if is_new_key else override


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


def _groups() -> dict[str, list[str]]:
    groups: dict[str, set[str]] = {}
    for path in (path for folder in search_paths.config_folders() for path in folder.glob("*/*.yaml")):
        groups.setdefault(path.parent.name, set()).add(path.stem)
    return {group: sorted(names) for group, names in sorted(groups.items())}


def _drop_arguments_of_replaced_classes(config: Any, overrides: list[str]) -> None:
    """With `model._target_=my.Model`, the experiment's arguments and pictures belong to another class."""
    keys = [key_of(each) for each in overrides]
    for group, shared in (("model", ()), ("data", SHARED_DATA_KEYS)):
        if f"{group}._target_" in keys:
            for name in [name for name in config[group] if name not in shared]:
                if not any(f"{key}.".startswith(f"{group}.{name}.") for key in keys):
                    del config[group][name]
    if "model._target_" in keys and not any(key.startswith("callbacks.pictures") for key in keys):
        config.callbacks.pop("pictures", None)
