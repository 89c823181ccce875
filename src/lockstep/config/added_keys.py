"""Hydra accepts any `+KEY=VALUE`. A key that nothing reads is a mistake, so it is refused."""

import difflib
import re
from collections.abc import Iterable

from omegaconf import DictConfig, OmegaConf

from lockstep import UsageError
from lockstep.config import config_files
from lockstep.run_folder.plain import flatten, is_under

# Each of these sections refuses for itself a key that it does not know.
_CHECKED_ELSEWHERE = ("hydra", "trainer", "hparams_search", "callbacks.checkpoints", "fsdp.blocks")
_INTERPOLATED_KEY = re.compile(r"\$\{(?:oc\.select:)?\s*\.*([\w.]+)\s*[,}\[]")


def check(composed: DictConfig, added: Iterable[str]) -> None:
    """A key is read if it is an option of Lockstep's or an argument of a `_target_`, or if a value is made from it."""
    flat = flatten(OmegaConf.to_container(composed))
    with_target = [key.removesuffix("._target_") for key in flat if key.endswith("._target_")]
    interpolated = _INTERPOLATED_KEY.findall(" ".join(str(value) for value in flat.values()))
    for key in added:
        read = [*with_target, *interpolated, *_CHECKED_ELSEWHERE, *config_files.shipped_options()]
        if not any(is_under(key, each) or is_under(each, key) for each in read):
            hint = suggestion(key, flat) or " --help lists the options."
            raise UsageError(f"Nothing reads {key}, so +{key} would change nothing.{hint}")


def suggestion(key: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?", or "". An option of the same name comes first: `lr` means `optimizer.lr`."""
    others = sorted(each for each in known if each != key and each.startswith("hydra") == key.startswith("hydra"))
    name = key.rpartition(".")[2]
    close = [each for each in others if each.rpartition(".")[2] == name]
    if not close:
        close = difflib.get_close_matches(key, others, n=1)
    return f" Did you mean {' or '.join(close[:3])}?" if close else ""
