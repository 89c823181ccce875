"""Composes the config that a command line asks for, with Hydra, and explains its errors."""

import re
from dataclasses import dataclass

import yaml
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from lockstep import UsageError, extras
from lockstep.config import added_keys, config_files, hydra_settings, settings
from lockstep.config.overrides import is_swept, key_of, root_of, value_of, values_of
from lockstep.run_folder import migration
from lockstep.run_folder.plain import flatten, is_under

# The sections whose `_target_` may be replaced on the command line, and the keys that each then keeps.
_REPLACEABLE = {
    "model": (),
    "data": settings.SHARED_DATA_KEYS,
    "hparams_search.sampler": ("seed",),
    "hparams_search.pruner": (),
}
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
        if self.config_name != "eval":
            return []
        return [each for each in self.overrides if key_of(each).split(".")[0] in ("data", "model")]

    def compose(self) -> DictConfig:
        """Return the config, with its interpolations still open. In a sweep, each key has the first of its values."""
        overrides = _with_pluses([_first_value(each) for each in self._on_config_files()])
        if any(each.startswith("hydra/launcher=submitit") for each in overrides):
            extras.require("submitit", "submitit", purpose="Hydra's submitit launcher")
        try:
            composed = self._compose(overrides)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise UsageError(self._explain(error)) from error
        swept = [each for each in self.overrides if is_swept(each)]
        if swept and not hydra_settings.is_sweep(composed):
            raise UsageError(
                f"{swept[0]} holds several values. Add -m to sweep over them, or write key=[a,b] for a list."
            )
        return composed

    def _on_config_files(self) -> list[str]:
        return [each for each in self.overrides if each not in self.on_stored_config]

    def _compose(self, overrides: list[str]) -> DictConfig:
        # output_dir is set last, since the upgrade needs the one that the files name.
        folders = [each for each in overrides if each.lstrip("+").startswith("output_dir=")]
        others = [each for each in overrides if each not in folders]
        composed = config_files.new_hydra().compose_config(self.config_name, others, RunMode.RUN, from_shell=False)
        _upgrade(composed)
        for each in folders:
            composed.output_dir = value_of(each)

        added = [key_of(each) for each in others if re.match(r"\++[\w.]+=", each)]
        added_keys.check(composed, [key for key in added if key not in config_files.groups()])
        if self.multirun:
            composed.hydra.mode = RunMode.MULTIRUN
        typed_keys = [key_of(each) for each in overrides]
        hydra_settings.check(composed, typed_keys)
        if hydra_settings.is_sweep(composed):  # until a trial gets its number, so that the config can be checked
            composed.hydra.job.num = 0
            composed.hydra.job.id = "0"
        with open_dict(composed):
            if not settings.unresolved(composed).get("name"):
                composed.name = composed.hydra.runtime.choices.get("experiment") or self.config_name
            _drop_arguments_of_replaced_classes(composed, typed_keys)
        return composed

    def _explain(self, error: Exception) -> str:
        if isinstance(error, MissingConfigException):
            missing = str(error.missing_cfg_file)
            if missing.startswith("hydra/") and not missing.startswith("hydra/launcher"):
                return hydra_settings.refusal(missing.rpartition("/")[0].replace("/", "."))
            if error.options:
                group, _, name = missing.rpartition("/")
                return f"There is no {group} {name!r}. Choose from: {', '.join(error.options)}."
        hydras_words = str(error).split("\nConfig search path")[0].strip()
        if isinstance(error, ConfigCompositionException):
            return self._wrong_key() or hydras_words
        return hydras_words

    def _wrong_key(self) -> str | None:
        """Find the override that lacks a plus or has one too many, by a config with only the groups chosen."""
        overrides = _with_pluses(self._on_config_files())
        choices = [each for each in overrides if _chooses_from_group(each)]
        if choices == overrides:
            return None
        known = flatten(OmegaConf.to_container(Request(self.config_name, choices, multirun=True).compose()))
        for each in overrides:
            if each in choices:
                continue
            key = key_of(each)
            if each.startswith(f"+{key}") and known.get(key) is not None:
                return f"The config has {key} already, so write it without the plus."
            if each.startswith("+"):
                known[key] = None  # a later override may set it
            elif key.startswith("hydra.sweeper.") and key not in known:
                return hydra_settings.refusal(key)
            elif key.startswith("hparams_search.") and "hparams_search" not in map(key_of, choices):
                return f"{key} is an option of a search. Add hparams_search=optuna."
            elif not any(is_under(name, key) for name in known):
                return _no_such_option(key, list(known))
        return None


def _chooses_from_group(override: str) -> bool:
    key = key_of(override)
    return key in config_files.groups() or "/" in key or "@" in key


def _no_such_option(key: str, known: list[str]) -> str:
    hint = added_keys.suggestion(key, [*known, *config_files.groups()])
    section = key.rpartition(".")[0]
    if section in ("trainer", "model", "data") or f"{section}._target_" in known:
        hint += f" To add an argument, write +{key}=VALUE."
    return f"There is no option {key}.{hint} --help lists them."


def _first_value(override: str) -> str:
    if root_of(override) in settings.COMMAND_KEYS and is_swept(override):
        raise UsageError(f"{key_of(override)} steers the whole sweep, so it takes one value, not {override}.")
    return values_of(override)[0]


def _with_pluses(overrides: list[str]) -> list[str]:
    """Write "++", which sets a key whether or not the config has it, where the user cannot know which it is.

    Hydra wants a plus exactly when the config lacks the key, and it still sees the arguments of a replaced class.
    """
    keys = [key_of(each) for each in overrides]
    of_new_classes = [f"+{section}." for section in _REPLACEABLE if f"{section}._target_" in keys]
    prefixes = (*_NEED_NO_PLUS, *of_new_classes)
    return [f"++{each.lstrip('+')}" if each.startswith(prefixes) else each for each in overrides]


def _upgrade(composed: DictConfig) -> None:
    """An experiment may be a copy of the config.yaml of a run, which an earlier release may have written."""
    plain = settings.unresolved(composed)
    before = flatten(plain)
    migration.upgrade_config(plain)
    with open_dict(composed):
        for key in composed.keys() - plain.keys():
            del composed[key]
    for key, value in flatten(plain).items():
        if isinstance(value, str) and value != before[key]:
            OmegaConf.update(composed, key, value)


def _drop_arguments_of_replaced_classes(composed: DictConfig, typed_keys: list[str]) -> None:
    """With `model._target_=my.Model`, the experiment's arguments and pictures belong to another class."""
    for section, kept in _REPLACEABLE.items():
        if f"{section}._target_" not in typed_keys:
            continue
        node = OmegaConf.select(composed, section) or {}
        for name in list(node):
            was_typed = any(is_under(key, f"{section}.{name}") for key in typed_keys)
            if name not in kept and not was_typed:
                del node[name]
    if "model._target_" in typed_keys and not any(key.startswith("callbacks.pictures") for key in typed_keys):
        composed.callbacks.pop("pictures", None)
