"""Calls the user's collate function, so that it gives the same batch on whichever rank or worker it runs."""

from collections.abc import Callable
from typing import Any

from lockstep.batches.generators import Generators
from lockstep.batches.loaders.interface import Setting
from lockstep.batches.randomness import derive

CollateFunction = Callable[[Any], object]  # takes a list of samples, or whatever the data set's `__getitems__` gave


class Collate:
    """The user's collate function, with the generators that it may draw from."""

    def __init__(self, function: CollateFunction, setting: Setting) -> None:
        self.function = function
        self.generators = Generators(function, setting.stop_at, setting.label)

    def __call__(self, seed: int, key: object, samples: object) -> object:
        """Return the batch, collated with all generators seeded from `seed` and `key`, such as the samples' indices."""
        with self.generators.kept():
            self.generators.seed(derive(seed, key))
            batch = self.function(copy_dicts(samples))
        if self.generators.finds_more():  # the call has made a generator, which was not seeded
            return self(seed, key, samples)
        return batch


def copy_dicts(samples: object) -> object:
    """Return the samples with a shallow copy of each dict. Collators often pop a key, and may be called again."""
    if type(samples) is not list:
        return samples
    return [dict(each) if type(each) is dict else each for each in samples]
