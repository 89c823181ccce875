"""`lockstep rerun`: a stored run's config becomes Hydra's primary config, so overrides work as they do for train.py."""

import copy
import os
import re
from contextlib import suppress
from pathlib import Path

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lockstep import UsageError, notice, search_paths, trees
from lockstep.config import config_files, settings
from lockstep.config.overrides import key_of, value_of
from lockstep.config.request import Request
from lockstep.run import scripts
from lockstep.run_folder import folder, migration, provenance, sources, trust
from lockstep.run_folder.paths import OUTPUT_DIR
from lockstep.run_folder.plain import Config, flatten, nodes
from lockstep.run_folder.secrets import refuse_redacted

MOST_LISTED = 5  # names in a warning


def take_trust(request: Request) -> list[str]:
    """Take `trust=` out of the request, since it is for this command and no part of the new run."""
    trusted = []
    for override in [each for each in request.overrides if key_of(each) == "trust"]:
        request.overrides.remove(override)
        value = value_of(override)
        names = value if isinstance(value, list) else [value]
        trusted += [str(name) for name in names]
    search_paths.make_code_importable(trusted)
    return trusted


class StoredRun:
    """The folder of a training, which may be a stranger's."""

    def __init__(self, path: Path) -> None:
        if (path / "trials.csv").is_file():
            raise UsageError(f"{path} holds a sweep. Name one of its trials, which are the folders in it.")
        if not (path / "config.yaml").is_file():
            raise UsageError(f"{path} is no run folder: it has no config.yaml.")
        config = folder.read_config(path)
        has_sections = all(isinstance(config.get(key), dict) for key in ("model", "data", "trainer"))
        if "resume" not in config or not has_sections:
            raise UsageError(f"{path} holds no training. An evaluation is repeated with the command in its run.json.")
        self.path = path
        self.config = {key: value for key, value in config.items() if key not in (*settings.COMMAND_KEYS, "defaults")}
        starts = provenance.starts(path) or [{}]
        self._first_start = migration.upgrade_start(starts[0])
        self._last_start = migration.upgrade_start(starts[-1])

    def register_config(self, overrides: list[str]) -> None:
        """Make the stored config the one that Hydra knows as "rerun"."""
        typed_keys = [key_of(each) for each in overrides]
        if "experiment" in typed_keys:
            raise UsageError("A rerun takes its experiment from the run. For another one, use `lockstep train`.")
        config = settings.unresolved(self._as_new_run())
        groups = [group for group in config_files.groups() if group != "experiment"]
        for group in groups:
            if group in typed_keys:  # its file takes the place of the stored section
                replaced = config.pop(group, None)
                if group == "data":
                    config["data"] = {key: replaced[key] for key in settings.SHARED_DATA_KEYS}
        defaults = ["_self_", *({group: None} for group in groups)]
        ConfigStore.instance().store("rerun", {"defaults": defaults, **config})

    def _as_new_run(self) -> DictConfig:
        config = OmegaConf.create(trees.map_leaves(str, _escaped, self.config))
        stored_keys = flatten(self.config)
        for key, default in config_files.shipped_options().items():
            if key not in stored_keys:
                OmegaConf.update(config, key, default)
        config.output_dir = None
        config.resume = False
        if config.ckpt_path:
            config.ckpt_path = os.path.join(self._first_start.get("directory", ""), config.ckpt_path)
        for key, text in self._last_start["interpolations"].items():
            _link(config, key, text)
        return config

    def check_trusted(self, resolved: Config, overrides: list[str], trusted: list[str]) -> None:
        """Check what `resolved`, which has the overrides, still has of the stored config."""
        refuse_redacted(settings.passed_to_code(resolved), given=[key_of(each) for each in overrides])
        remaining = _targets(resolved)
        for target in _targets(self.config):
            if target in remaining and not trust.may_train_with(target, trusted):
                raise UsageError(
                    f"The run's config names {target!r}, which is neither in your configs nor a class of your project. "
                    "Rerun it from its project's folder or, if you trust it, add trust=[ITS_PACKAGE]."
                )

    def stages(self) -> scripts.Stages:
        """Return the stages that the run had, as the user's project has them now."""
        return scripts.of_stored_run(self.path, self._last_start["stages"], self._last_start["code"] or {})

    def say_what_differs(self, resolved: Config) -> None:
        """Warn of code, data and packages that are not as the run had them."""
        start = self._last_start
        if start["code"] is None:
            notice(f"{self.path} has no digests of its code and data, so a change to them would go unnoticed.")
        code = sources.changed_code(start["code"] or {})
        self._warn("code differs", code)

        data_now = sources.data_digests(resolved)
        self._warn("data differs", [key for key, digest in start["data"].items() if data_now.get(key) != digest])

        installed = provenance.packages()
        packages = []
        for name, version in start.get("packages", {}).items():
            if name in installed and installed[name] != version:
                packages.append(f"{name} ({version} against {installed[name]})")
        self._warn("packages differ", packages)

        commit = str(start.get("git_snapshot") or start.get("git_commit"))
        if code and re.fullmatch("[0-9a-f]+", commit):
            notice(f"To get the run's code beside yours: git worktree add ../earlier {commit[:12]}")

    def _warn(self, what: str, names: list[str]) -> None:
        if not names:
            return
        listed = ", ".join(names[:MOST_LISTED])
        if len(names) > MOST_LISTED:
            listed += f" and {len(names) - MOST_LISTED} more"
        notice(f"Warning: the {what} from what {self.path} had: {listed}.")


def _escaped(text: str) -> str:
    """The stored values are resolved, so any "${" in them is plain text, except in `${output_dir}`."""

    def escape(found: re.Match[str]) -> str:
        backslashes = 2 * found["backslashes"]  # OmegaConf halves those before an interpolation
        return backslashes + (OUTPUT_DIR if found["folder"] else r"\${")

    return re.sub(r"(?P<backslashes>\\*)\$\{(?P<folder>output_dir\})?", escape, text)


def _link(config: DictConfig, key: str, text: object) -> None:
    """Put an interpolation back, so that `scheduler.max_lr` follows a new `optimizer.lr` as it does in train.py.

    Only if it gives the stored value, so that it can bring nothing new into the run, such as a variable's value.
    """
    with suppress(OmegaConfBaseException):
        linked = copy.deepcopy(config)
        OmegaConf.update(linked, key, text, merge=False)
        if OmegaConf.to_container(linked, resolve=True) == OmegaConf.to_container(config, resolve=True):
            OmegaConf.update(config, key, text, merge=False)


def _targets(config: Config) -> list[object]:
    return [node["_target_"] for node in nodes(config) if isinstance(node, dict) and "_target_" in node]
