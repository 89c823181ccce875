"""Keeps a run's files in its own folder, wherever that folder is moved.

A stored config never holds the folder's path. It says `${output_dir}`, as the config files do.
"""

from pathlib import Path
from typing import Any

from lockstep import search_paths
from lockstep.messages import UsageError

OUTPUT_DIR = "${output_dir}"
OF_THIS_START = ("sweep", "search")  # the keys with which a sweep ties a trial to itself
_WRITTEN_TO = ("save_dir", "dirpath", "default_root_dir")  # Lightning's names for a folder to write into


def placed(config: Any, folder: str | Path) -> Any:
    """A copy of a stored config, or of a part of it, for use in `folder`."""
    if isinstance(config, dict):
        return {key: placed(value, folder) for key, value in config.items()}
    if isinstance(config, list):
        return [placed(value, folder) for value in config]
    return config.replace(OUTPUT_DIR, str(folder)) if isinstance(config, str) else config


def check_writes_at_home(flat: dict[str, Any]) -> None:
    """`flat` is a flattened config whose `output_dir` is final."""
    home = Path(flat["output_dir"]).resolve()
    for key, value in flat.items():
        if key.rpartition(".")[2] in _WRITTEN_TO and isinstance(value, str):
            path = Path(value).expanduser().resolve()
            if not path.is_relative_to(home) and (other := search_paths.run_folder_around(path)):
                raise UsageError(
                    f"{key}={value} would write into the run in {other}. Write '{OUTPUT_DIR}' in place of that folder."
                )
