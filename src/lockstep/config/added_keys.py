"""Hydra accepts any `+KEY=VALUE`. A key that nothing reads is a mistake, so it is refused."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from lockstep import search_paths
from lockstep.config import settings
from lockstep.messages import UsageError

# Each of these refuses for itself a key that it does not know.
_CHECKED_ELSEWHERE = ("hydra.", "trainer.", "hparams_search.", "callbacks.checkpoints.", "fsdp.blocks.")


def check(config: DictConfig, added: Iterable[str]) -> None:
    """A key is read if it is an option of Lockstep's or an argument of a `_target_`, or if a value is made from it."""
    flat = settings.flatten(OmegaConf.to_container(config))
    owners = [key.removesuffix("_target_") for key in flat if key.endswith("._target_")]
    referred = re.findall(r"\$\{(?:oc\.select:)?\s*\.*([\w.]+)\s*[,}\[]", " ".join(map(str, flat.values())))
    for key in added:
        read = [*owners, *_CHECKED_ELSEWHERE, *(f"{each}." for each in (*referred, *shipped_options()))]
        if not any(f"{key}.".startswith(each) or each.startswith(f"{key}.") for each in read):
            hint = suggestion(key, flat.keys() - {key}) or " --help lists the options."
            raise UsageError(f"Nothing reads {key}, so +{key} would change nothing.{hint}")


def shipped_options() -> settings.Config:
    """Those of Lockstep's own train.yaml, flat. A project's may leave some out."""
    options: Any = OmegaConf.to_container(OmegaConf.load(search_paths.SHIPPED / "configs" / "train.yaml"))
    return settings.flatten({key: value for key, value in options.items() if key != "defaults"})


def suggestion(key: str, known: Iterable[str]) -> str:
    """For a message. An option of the same name in some section comes first: `lr` means `optimizer.lr`."""
    others = sorted(each for each in known if each != key and each.startswith("hydra") == key.startswith("hydra"))
    name = key.rpartition(".")[2]
    close = [each for each in others if each.rpartition(".")[2] == name] or difflib.get_close_matches(key, others, 1)
    return f" Did you mean {' or '.join(close[:3])}?" if close else ""
