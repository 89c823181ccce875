"""From Hydra's way of writing a range or a list of values to Optuna's."""

import math

from hydra.core.override_parser.types import IntervalSweep, RangeSweep
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from lockstep import UsageError
from lockstep.config.overrides import key_of, parsed, value_of, values_of
from lockstep.run_folder.secrets import redacted_overrides


def of(override: str) -> BaseDistribution:
    """Return the distribution for a swept override. Its choices are text, without secrets."""
    sweep = parsed(override).value()
    try:
        if isinstance(sweep, IntervalSweep):
            assert sweep.start is not None and sweep.end is not None
            if isinstance(sweep.start, int):
                return IntDistribution(sweep.start, int(sweep.end), log="log" in sweep.tags)
            return FloatDistribution(sweep.start, sweep.end, log="log" in sweep.tags)
        if isinstance(sweep, RangeSweep) and not sweep.shuffle and isinstance(sweep.step, int) and sweep.step > 0:
            values = list(sweep.range())
            return IntDistribution(int(values[0]), int(values[-1]), step=sweep.step, log="log" in sweep.tags)
    except ValueError as error:
        raise UsageError(f"Cannot search {override}: {error}") from error
    choices = {redacted_overrides([each])[0].partition("=")[2] for each in values_of(override)}
    return CategoricalDistribution(sorted(choices))


def grid_points(key: str, distribution: BaseDistribution, given: list[object] | None) -> list[object]:
    """Return the values of one key for GridSampler: those `given` in its `search_space`, or else all."""
    if isinstance(distribution, CategoricalDistribution):
        if not given:
            return list(distribution.choices)
        as_typed = {str(value_of(f"{key}={choice}")): choice for choice in distribution.choices}
        return [as_typed.get(str(value), value) for value in given]
    if given:
        return given
    if not isinstance(distribution, IntDistribution):
        raise UsageError(f"GridSampler needs a list of values for {key_of(key)}, not an interval.")
    return list(range(distribution.low, distribution.high + 1, distribution.step))


def shortened(value: object, distribution: BaseDistribution) -> object:
    """Round a float to four digits of its range, so that the table and the best command are readable and exact."""
    if not (isinstance(distribution, FloatDistribution) and isinstance(value, float)):
        return value
    scale = value if distribution.log else distribution.high - distribution.low
    rounded = round(value, 3 - math.floor(math.log10(scale)))
    return min(max(rounded, distribution.low), distribution.high)
