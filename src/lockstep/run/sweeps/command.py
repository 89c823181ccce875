"""`train.py -m`: checks every trial's config, before torch is imported and before the first trial runs."""

from omegaconf import DictConfig

from lockstep import extras
from lockstep.config import lightning_spelling, settings, validation
from lockstep.config.request import Request
from lockstep.run.scripts import Stages
from lockstep.run.sweeps.space import Space


def sweep(request: Request, head: DictConfig, stages: Stages) -> int:
    """Run the sweep, and return the exit status. `head` is the config with the first of each key's values."""
    space = Space(request, head)
    if head.get("hparams_search"):
        extras.require("search", "optuna", purpose="hparams_search")
        to_check = space.extremes()
    else:
        to_check = space.grid()
    composed = [space.compose(chosen) for chosen in to_check]
    configs = [settings.resolve(each) for each in composed]
    for config in configs:
        validation.check(config)
    lightning_spelling.choose_for_configs(configs)
    from lockstep.run.sweeps import conducting

    return conducting.conduct(space, head, composed, configs, stages)
