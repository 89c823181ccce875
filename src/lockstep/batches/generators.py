"""Seeds the generators that a data set or a collate function keeps for itself, as albumentations and MONAI do."""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lockstep.batches import holdings
from lockstep.batches.holdings import Generator
from lockstep.batches.randomness import derive, host_state, seed_host


class Generators:
    """The global generators, and those inside `owner`. The search for them does not enter the objects in `stop_at`.

    `label` goes into the seeds, and keeps loaders apart. Without it, a validation and a test set that are each made
    from a generator of their own would be equal.
    """

    def __init__(self, owner: object, stop_at: Sequence[object], label: str) -> None:
        self._label = label
        self._owner = owner
        self._stop_at = stop_at
        self._own: dict[str, Generator] | None = None
        self._has_looked_again = False

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker gets a copy of the owner, and looks for its generators anew."""
        return vars(Generators(self._owner, (), self._label))

    def forget(self) -> None:
        """Call when the owner may have made new generators: in a new worker, and after the hooks of an epoch."""
        self._own = None
        self._has_looked_again = False

    @property
    def own(self) -> dict[str, Generator]:
        """The owner's generators, by their paths."""
        if self._own is None:
            self._own = holdings.generators(self._owner, self._stop_at)
        return self._own

    def finds_more(self) -> bool:
        """Whether the owner's first use has made a generator. Call after each use, and if so, repeat that use."""
        if self._has_looked_again:
            return False
        before = list(self.own.values())
        self._own = None
        self._has_looked_again = True
        return any(each not in before for each in self.own.values())

    def seed(self, seed: int) -> None:
        seed_host(seed)
        for path, generator in self.own.items():
            _seed(generator, derive(seed, self._label, path))

    def state(self) -> tuple[object, ...]:
        """Return a value for `==`, which changes whenever anything draws from these generators."""
        return host_state(), [pickle.dumps(get_state(each)) for each in self.own.values()]

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Restore the owner's generators when this context ends, since a sampler or the model may share them."""
        states = [(each, get_state(each)) for each in self.own.values()]
        try:
            yield
        finally:
            for generator, state in states:
                set_state(generator, state)


def get_state(generator: Generator) -> object:
    """Return the state of any kind of generator, for `set_state`. It holds no tensor."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator._bit_generator, np.random.MT19937):
        generator.seed(seed % 2**32)
    else:  # RandomState.seed refuses any other bit generator
        generator.set_state(type(generator._bit_generator)(seed).state)  # type: ignore[arg-type]
