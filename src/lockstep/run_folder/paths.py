"""Keeps a run's files in its own folder, wherever that folder is moved.

A stored config never holds the folder's path. It says `${output_dir}`, as the config files do.
"""

import copy
from pathlib import Path

from lockstep import UsageError, search_paths, trees
from lockstep.run_folder.plain import Config, flatten

OUTPUT_DIR = "${output_dir}"
OF_THIS_START = ("sweep", "search")  # the keys with which a sweep ties a trial to itself
_WRITTEN_TO = ("save_dir", "dirpath", "default_root_dir")  # Lightning's names for a folder to write into


def placed(config: Config, folder: str | Path) -> Config:
    """Return a copy of a stored config for use in `folder`."""
    return trees.map_leaves(str, lambda text: text.replace(OUTPUT_DIR, str(folder)), copy.deepcopy(config))


def check_writes_at_home(config: Config) -> None:
    """Refuse a config, with its final `output_dir`, in which a logger or a callback writes into another run."""
    home = Path(config["output_dir"]).resolve()
    for key, value in flatten(config).items():
        if key.rpartition(".")[2] not in _WRITTEN_TO or not isinstance(value, str):
            continue
        path = Path(value).expanduser().resolve()
        other_run = search_paths.run_folder_around(path)
        if other_run and not path.is_relative_to(home):
            raise UsageError(
                f"{key}={value} would write into the run in {other_run}. Write '{OUTPUT_DIR}' in place of that folder."
            )
