"""What --help shows: the config, with the comment that each option has in its file."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml
from omegaconf import DictConfig, OmegaConf

from lockstep import search_paths
from lockstep.config import settings


def explained(composed: DictConfig, primary: str) -> str:
    """Return the config as YAML with comments. `primary` is "train" or "eval"."""
    comments = _all_comments(composed, primary)
    text = OmegaConf.to_yaml(settings.without(composed, ["hydra"]))
    lines = text.splitlines()
    for key, line in _keys(yaml.compose(text)):
        if key in comments:
            lines[line] = f"{lines[line]:<34}  # {comments[key]}"
    return "\n".join(lines)


def _all_comments(composed: DictConfig, primary: str) -> dict[str, str]:
    """Return each option's comment. If several files have one, a group's comes before the experiment's."""
    choices = composed.hydra.runtime.choices
    patterns = ["callbacks/*.yaml", "logger/*.yaml"]
    patterns += [f"{group}/{choice}.yaml" for group, choice in choices.items() if group != "experiment"]
    patterns += [f"{primary}.yaml", f"experiment/{choices.get('experiment')}.yaml"]
    comments: dict[str, str] = {}
    for pattern in patterns:
        for folder in search_paths.config_folders():
            for file in folder.glob(pattern):
                with suppress(UnicodeError, yaml.YAMLError):  # Hydra reports it, if the file is chosen
                    comments = _comments_in(file, file.parent.relative_to(folder)) | comments
    return comments


def _comments_in(file: Path, group: Path) -> dict[str, str]:
    text = file.read_text(encoding="utf-8-sig")
    prefix = ""
    if "@package _global_" not in text:
        prefix = "".join(f"{part}." for part in group.parts)
    lines = text.splitlines()
    comments = {}
    for key, line in _keys(yaml.compose(text), prefix):
        comment = lines[line].partition(" # ")[2]
        if comment:
            comments[key] = comment
    return comments


def _keys(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield each key's full name, and the number of its line."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield f"{prefix}{key.value}", key.start_mark.line
            yield from _keys(value, f"{prefix}{key.value}.")
