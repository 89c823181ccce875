"""`lockstep rerun`: a stored run's config becomes Hydra's primary config, so overrides work as they do for train.py."""

import copy
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lockstep import search_paths
from lockstep.config import added_keys, options, settings
from lockstep.config.settings import Config
from lockstep.messages import UsageError, notice
from lockstep.run_folder import folder, migration, provenance, sources
from lockstep.run_folder.paths import OUTPUT_DIR
from lockstep.run_folder.secrets import refuse_redacted
from lockstep.run_folder.trust import may_train_with


def read(run: Path) -> Config:
    if (run / "trials.csv").is_file():
        raise UsageError(f"{run} holds a sweep. Name one of its trials, which are the folders in it.")
    if not (run / "config.yaml").is_file():
        raise UsageError(f"{run} is no run folder: it has no config.yaml.")
    config = folder.read_config(run)
    if "resume" not in config or not all(isinstance(config.get(key), dict) for key in ("model", "data", "trainer")):
        raise UsageError(f"{run} holds no training. An evaluation is repeated with the command in its run.json.")
    return {key: value for key, value in config.items() if key not in (*settings.COMMAND_KEYS, "defaults")}


def take_trust(request: options.Request) -> list[str]:
    """`trust=` is for this command, and no part of the new run."""
    given = [options.value_of(each) for each in request.overrides if options.key_of(each) == "trust"]
    request.overrides = [each for each in request.overrides if options.key_of(each) != "trust"]
    trusted = [str(name) for value in given for name in (value if isinstance(value, list) else [value])]
    search_paths.make_code_importable(trusted)
    return trusted


def register(run: Path, stored: Config, overrides: list[str]) -> None:
    """Makes it the config named "rerun"."""
    if "experiment" in map(options.key_of, overrides):
        raise UsageError("A rerun takes its experiment from the run. For another one, use `lockstep train`.")
    starts = provenance.starts(run) or [{}]
    config: Any = OmegaConf.create(_escaped(stored))
    for key, default in added_keys.shipped_options().items():
        if key not in settings.flatten(stored):
            OmegaConf.update(config, key, default)
    config.output_dir, config.resume = None, False
    if config.ckpt_path:
        config.ckpt_path = os.path.join(starts[0].get("directory", ""), config.ckpt_path)
    for key, text in starts[-1].get("interpolations", migration.INTERPOLATIONS).items():
        _link(config, key, text)

    node: Any = OmegaConf.to_container(config)
    groups = [group for group in options.groups() if group != "experiment"]
    for group in set(groups) & set(map(options.key_of, overrides)):  # its file takes the place of the stored section
        replaced = node.pop(group, None)
        if group == "data":
            node["data"] = {key: replaced[key] for key in options.SHARED_DATA_KEYS}
    ConfigStore.instance().store("rerun", {"defaults": ["_self_", *({group: None} for group in groups)], **node})


def _escaped(value: Any) -> Any:
    """The stored values are resolved, so any other "${" in them is plain text."""
    if isinstance(value, dict):
        return {key: _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escaped(inner) for inner in value]
    if not isinstance(value, str):
        return value
    return re.sub(r"(\\*)\$\{(output_dir\})?", lambda it: 2 * it[1] + (OUTPUT_DIR if it[2] else r"\${"), value)


def _link(config: Any, key: str, text: Any) -> None:
    """Puts an interpolation back, so that `scheduler.max_lr` follows a new `optimizer.lr` as it does in train.py.

    Only if it gives the stored value, so that it can bring nothing new into the run, such as a variable's value.
    """
    with suppress(OmegaConfBaseException):
        trial = copy.deepcopy(config)
        OmegaConf.update(trial, key, text, merge=False)
        if OmegaConf.to_container(trial, resolve=True) == OmegaConf.to_container(config, resolve=True):
            OmegaConf.update(config, key, text, merge=False)


def check(stored: Config, config: Config, overrides: list[str], trusted: list[str]) -> None:
    """`config` has the overrides. What it still has of `stored` may come from a stranger."""
    refuse_redacted(settings.passed_to_code(config), given=list(map(options.key_of, overrides)))
    for target in _targets(stored):
        if target in _targets(config) and not may_train_with(target, trusted):
            raise UsageError(
                f"The run's config names {target!r}, which is neither in your configs nor a class of your project. "
                "Rerun it from its project's folder or, if you trust it, add trust=[ITS_PACKAGE]."
            )


def _targets(config: Any) -> list[Any]:
    own = [config["_target_"]] if isinstance(config, dict) and "_target_" in config else []
    inner = config.values() if isinstance(config, dict) else config if isinstance(config, list) else ()
    return own + [target for each in inner for target in _targets(each)]


def say_what_differs(run: Path, config: Config) -> None:
    starts = provenance.starts(run)
    start = starts[-1] if starts else {}
    if "code" not in start:
        notice(f"{run} has no digests of its code and data, so a change to them would go unnoticed.")
    code = [path for path, digest in start.get("code", {}).items() if sources.code_digest(path) != digest]
    now = sources.data_digests(config)
    data = [key for key, digest in start.get("data", {}).items() if now.get(key) != digest]
    versions = provenance.packages()
    packages = [
        f"{name} ({version} against {versions[name]})"
        for name, version in start.get("packages", {}).items()
        if versions.get(name, version) != version
    ]
    for what, names in (("code differs", code), ("data differs", data), ("packages differ", packages)):
        if names:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            notice(f"Warning: the {what} from what {run} had: {', '.join(names[:5])}{more}.")
    commit = str(start.get("git_snapshot") or start.get("git_commit"))
    if code and re.fullmatch("[0-9a-f]+", commit):
        notice(f"To get the run's code beside yours: git worktree add ../earlier {commit[:12]}")
