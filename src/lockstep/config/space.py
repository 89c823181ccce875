"""The values that a sweep ranges over."""

import itertools
import math

from omegaconf import DictConfig

from lockstep.config import options
from lockstep.config.options import Request, key_of, values_of
from lockstep.messages import UsageError


class Space:
    """A sweep's overrides, from `hydra.sweeper.params` and the command line. `swept` are those with several values."""

    def __init__(self, request: Request, head: DictConfig) -> None:
        params = (head.hydra.sweeper.get("params") or {}).items()
        self._given = _by_key([*(options.quoted(f"{key}={value}") for key, value in params), *request.overrides])
        self.config_name = request.config_name
        self._first = {key: values_of(each)[0] for key, each in self._given.items()}
        self.swept = [each for each in self._given.values() if len(set(values_of(each))) > 1]
        if "output_dir" in map(key_of, self.swept):
            raise UsageError("output_dir is the folder of the whole sweep, so it takes one value.")

    def filled(self, chosen: list[str]) -> list[str]:
        """All of one trial's overrides. A key that is not chosen has its first value."""
        return list((self._first | _by_key(chosen)).values())

    def compose(self, chosen: list[str]) -> DictConfig:
        return Request(self.config_name, self.filled(chosen), multirun=True).compose()

    def grid(self) -> list[list[str]]:
        for each in self.swept:
            if options.parsed(each).is_interval_sweep():
                raise UsageError(
                    f"{each} is an interval, but a grid needs a list. Give one, or add hparams_search=optuna."
                )
        return combinations(self.swept)

    def extremes(self) -> list[list[str]]:
        """Enough trials to find a mistake in a search: each choice, and both ends of each range, one at a time."""
        if not self.swept:
            raise UsageError("There is nothing to search. Add a range, such as 'optimizer.lr=interval(1e-4,1e-1)'.")
        found: list[list[str]] = [[]]
        for each in self.swept:
            others = values_of(each)[1:]
            found += [[value] for value in (others[-1:] if options.parsed(each).is_range_sweep() else others)]
        return found


def combinations(swept: list[str]) -> list[list[str]]:
    values = [dict.fromkeys(values_of(each)) for each in swept]
    if (count := math.prod(map(len, values))) > options.MOST_VALUES:
        raise UsageError(f"{count:,} trials are more than {options.MOST_VALUES:,}. Search with hparams_search=optuna.")
    return [list(each) for each in itertools.product(*values)]


def _by_key(overrides: list[str]) -> dict[str, str]:
    return {each.partition("=")[0]: each for each in overrides}
