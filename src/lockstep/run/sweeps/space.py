"""The values that a sweep ranges over."""

import itertools
import math

from omegaconf import DictConfig

from lockstep import UsageError
from lockstep.config import settings
from lockstep.config.overrides import MOST_VALUES, key_of, parsed, quoted, root_of, value_of, values_of
from lockstep.config.request import Request
from lockstep.run_folder.plain import flatten

_OF_THE_SWEEP = (*settings.COMMAND_KEYS, "output_dir", "resume")
_FOR_ANY_RUN = ("hydra.searchpath", "hydra.job.")
_FOLD_KEYS = ("data.fold", "data.folds")


class Space:
    """A sweep's overrides, from `hydra.sweeper.params` and the command line.

    `swept` are those with several values, such as "seed=1,2". A trial has `chosen` one of each, such as "seed=2".
    """

    def __init__(self, request: Request, head: DictConfig) -> None:
        params = head.hydra.sweeper.get("params") or {}
        from_files = [quoted(f"{key}={value}") for key, value in params.items()]
        given = _by_key([*from_files, *request.overrides])
        self._config_name = request.config_name
        self._first_values = {key: values_of(each)[0] for key, each in given.items()}
        self.swept = [each for each in given.values() if len(set(values_of(each))) > 1]
        if "output_dir" in map(key_of, self.swept):
            raise UsageError("output_dir is the folder of the whole sweep, so it takes one value.")

    def compose(self, chosen: list[str]) -> DictConfig:
        """Return a trial's config. A key that is not chosen has its first value."""
        return Request(self._config_name, self._filled(chosen), multirun=True).compose()

    def _filled(self, chosen: list[str]) -> list[str]:
        return list((self._first_values | _by_key(chosen)).values())

    def grid(self) -> list[list[str]]:
        """Return what each trial of a plain sweep has chosen."""
        for each in self.swept:
            if parsed(each).is_interval_sweep():
                raise UsageError(
                    f"{each} is an interval, but a grid needs a list. Give one, or add hparams_search=optuna."
                )
        return combinations(self.swept)

    def extremes(self) -> list[list[str]]:
        """Return enough trials to find a mistake in a search: each choice, and both ends of each range, one by one."""
        if not self.swept:
            raise UsageError("There is nothing to search. Add a range, such as 'optimizer.lr=interval(1e-4,1e-1)'.")
        trials: list[list[str]] = [[]]  # the first has the first value of every key
        for each in self.swept:
            others = values_of(each)[1:]
            if parsed(each).is_range_sweep():
                others = others[-1:]
            trials += [[value] for value in others]
        return trials

    def single_run(self, values: dict[str, str]) -> list[str]:
        """Return the overrides of an ordinary run that has these values, by key, for the swept ones."""
        chosen = [_as_typed(each, values[key_of(each)]) for each in self.swept if key_of(each) in values]
        # Folds were a way to compare the settings. The final training has none.
        folds = _FOLD_KEYS if "data.fold" in map(key_of, self.swept) else ()
        overrides = [each for each in self._filled(chosen) if _is_of_run(each) and key_of(each) not in folds]

        # The search's own file may have set other options too.
        of_trial = flatten(settings.unresolved(self.compose(chosen))) | dict.fromkeys(folds)
        of_run = flatten(settings.unresolved(Request(self._config_name, overrides).compose()))
        for key, value in of_trial.items():
            if root_of(key) not in _OF_THE_SWEEP and value != of_run.get(key):
                overrides.append(quoted(f"++{key}={'null' if value is None else value}"))
        return overrides


def _is_of_run(override: str) -> bool:
    return root_of(override) not in _OF_THE_SWEEP or key_of(override).startswith(_FOR_ANY_RUN)


def _as_typed(swept: str, value: str) -> str:
    """Return the override for one of a sweep's values, spelled as the user did if it is one of a list."""
    for each in values_of(swept):
        if str(value_of(each)) == value:
            return each
    return quoted(f"{swept.partition('=')[0]}={value}")


def combinations(swept: list[str]) -> list[list[str]]:
    values = [dict.fromkeys(values_of(each)) for each in swept]  # without repeats, and in their order
    count = math.prod(len(each) for each in values)
    if count > MOST_VALUES:
        raise UsageError(f"{count:,} trials are more than {MOST_VALUES:,}. Search with hparams_search=optuna.")
    return [list(each) for each in itertools.product(*values)]


def _by_key(overrides: list[str]) -> dict[str, str]:
    return {each.partition("=")[0]: each for each in overrides}
