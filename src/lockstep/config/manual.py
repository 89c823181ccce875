"""What --help shows: the config, with the comment that each option has in its file."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml
from omegaconf import DictConfig, OmegaConf

from lockstep import search_paths


def explained(config: DictConfig, name: str) -> str:
    """`name` is that of the primary config."""
    choices = config.hydra.runtime.choices
    chosen = [f"{group}/{choice}.yaml" for group, choice in choices.items() if group != "experiment"]
    patterns = [
        "callbacks/*.yaml",
        "logger/*.yaml",
        *chosen,
        f"{name}.yaml",
        f"experiment/{choices.get('experiment')}.yaml",
    ]
    comments: dict[str, str] = {}
    for pattern in patterns:
        for folder in search_paths.config_folders():
            for file in folder.glob(pattern):
                with suppress(UnicodeError, yaml.YAMLError):  # Hydra reports it, if the file is chosen
                    comments = dict(_comments(file, file.parent.relative_to(folder))) | comments  # the first stays
    text = OmegaConf.to_yaml(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
    lines = text.splitlines()
    for key, at in _keys(yaml.compose(text)):
        lines[at] = f"{lines[at]:<34}  # {comments[key]}" if key in comments else lines[at]
    return "\n".join(lines)


def _comments(file: Path, group: Path) -> Iterator[tuple[str, str]]:
    text = file.read_text(encoding="utf-8-sig")
    prefix, lines = (
        "" if "@package _global_" in text else "".join(f"{part}." for part in group.parts),
        text.splitlines(),
    )
    for key, at in _keys(yaml.compose(text), prefix):
        if comment := lines[at].partition(" # ")[2]:
            yield key, comment


def _keys(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Each key's full name, and its line."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield f"{prefix}{key.value}", key.start_mark.line
        yield from _keys(value, f"{prefix}{key.value}.")
