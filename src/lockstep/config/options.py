"""From the command line to a config, through Hydra."""

import argparse
import difflib
import re
from dataclasses import dataclass
from typing import Any

import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from lockstep import search_paths
from lockstep.config import settings
from lockstep.messages import UsageError

SUMMARIES = {
    "train": "Train a model, then test its best checkpoint.\n\n  experiment=vae strategy=ddp trainer.gpus=2 data=mnist",
    "eval": "Evaluate a checkpoint and write its predictions.\n\n  ckpt_path=RUN/checkpoints/best.ckpt data.path=NEW",
    "verify": "Check that an experiment computes the same on one device, dp and ddp.\n\n  experiment=vae",
}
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
    config_name: str
    overrides: list[str]
    multirun: bool = False

    @property
    def on_stored_config(self) -> list[str]:
        """The overrides that eval applies to the config in the checkpoint, once that is read."""
        stored = self.config_name == "eval"
        return [each for each in self.overrides if stored and key_of(each).split(".")[0] in ("data", "model")]

    def compose(self, check: bool = True) -> DictConfig:
        overrides = [_add_or_set(each) for each in self.overrides if each not in self.on_stored_config]
        try:
            config = _hydra().compose_config(self.config_name, overrides, RunMode.RUN, from_shell=False)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise UsageError(self._explain(error)) from error
        with open_dict(config):
            choices = config.pop("hydra").runtime.choices
            config.name = config.get("name") or choices.get("experiment") or self.config_name
            _drop_arguments_of_replaced_classes(config, overrides)
        if check:
            settings.check(settings.resolve(config))
        return config

    def trials(self) -> list["Request"]:
        overrides = OverridesParser.create().parse_overrides(self.overrides)
        return [Request(self.config_name, trial) for trial in BasicSweeper.split_arguments(overrides, None)[0]]

    def _explain(self, error: Exception) -> str:
        text = str(error).split("\nConfig search path")[0].strip()
        if isinstance(error, MissingConfigException) and error.options:
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            return f"There is no {group} {name!r}. Choose from: {', '.join(error.options)}."
        if found := re.match(r"Could not override '([^']+)'", text):
            groups = [each for each in self.overrides if "." not in key_of(each) and key_of(each) in _groups()]
            known = settings.flatten(OmegaConf.to_container(Request(self.config_name, groups).compose(False)))
            close = difflib.get_close_matches(found[1], [*known, *_groups()], 1)
            hint = f" Did you mean {close[0]}?" if close and close[0] != found[1] else ""
            return f"There is no option {found[1]}.{hint} To add one, write +{found[1]}=VALUE. --help lists them."
        if "Ambiguous value" in text:
            return f"{text.splitlines()[0]}. Add -m to sweep over the values, or write key=[a,b] for a list."
        return text


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def value_of(override: str) -> Any:
    parsed = OverridesParser.create().parse_override(override)
    if parsed.is_sweep_override():
        raise UsageError(f"{override} holds several values. Write key=[a,b] for a list, or key=\"'a,b'\" for text.")
    return parsed.value()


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
        "eval" if command == "eval" else "train", [*map(_quoted, given.overrides)], getattr(given, "multirun", False)
    )
    if given.help or given.cfg:
        config = request.compose(check=False)
        if given.help:
            groups = "\n".join(f"  {group}: {', '.join(names)}" for group, names in _groups().items())
            folders = "\n".join(f"  {folder}" for folder in search_paths.config_folders())
            print(f"{parser.format_help()}\nconfig folders:\n{folders}\n\ngroups:\n{groups}\n\nconfig:")
        print(yaml.safe_dump(settings.resolve(config), sort_keys=False) if given.resolve else OmegaConf.to_yaml(config))
        raise SystemExit(0)
    return request


def _quoted(override: str) -> str:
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


def _hydra() -> Hydra:
    setup_globals()
    first, *others = search_paths.config_folders()
    search_path = create_config_search_path(f"file://{first}")
    for folder in others:
        search_path.prepend("lockstep", f"file://{folder}", SearchPathQuery(provider="schema"))
    GlobalHydra.instance().clear()
    return Hydra.create_main_hydra2("lockstep", search_path)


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
