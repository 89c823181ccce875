"""The config files of the project and of Lockstep, as Hydra finds them."""

from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import setup_globals
from omegaconf import OmegaConf

from lockstep import search_paths
from lockstep.run_folder.plain import Config, flatten


def new_hydra() -> Hydra:
    """Return a Hydra that looks in each of the config folders, in their order."""
    setup_globals()
    first, *others = search_paths.config_folders()
    search_path = create_config_search_path(f"file://{first}")
    for folder in others:
        search_path.prepend("lockstep", f"file://{folder}", SearchPathQuery(provider="schema"))
    GlobalHydra.instance().clear()
    return Hydra.create_main_hydra2("lockstep", search_path)


def groups() -> dict[str, list[str]]:
    """Return the choices of each group, such as {"optimizer": ["adam", "adamw", "sgd"]}."""
    choices: dict[str, set[str]] = {}
    for folder in search_paths.config_folders():
        for path in folder.glob("*/*.yaml"):
            choices.setdefault(path.parent.name, set()).add(path.stem)
    return {group: sorted(names) for group, names in sorted(choices.items())}


def shipped_options() -> Config:
    """Return the options of Lockstep's own train.yaml, flat. A project's file may leave some out."""
    options = flatten(OmegaConf.to_container(OmegaConf.load(search_paths.SHIPPED / "configs" / "train.yaml")))
    del options["defaults"]
    return options
