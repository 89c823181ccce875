"""Runs a batch on one device: Lightning's own step and backward pass, with seeding and a check that it is finite."""

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.batches.loaders.collation import Batch
from lockstep.batches.randomness import derive, seed_device, seed_host
from lockstep.distributed import processes
from lockstep.distributed.group import Group
from lockstep.distributed.watchdog import Watchdog
from lockstep.lightning_api import pl
from lockstep.messages import notice
from lockstep.sharding import batch_state
from lockstep.sharding.draws import rnn_dropout
from lockstep.sharding.mesh import Mesh
from lockstep.trainer import hooks, internals
from lockstep.trainer.checkpointing.resume_state import ResumeState
from lockstep.trainer.modes import Modes
from lockstep.trainer.statistics import Statistics
from lockstep.trainer.step import finite, latch
from lockstep.trainer.step.offload import offloading


@dataclass
class Layout:
    """Where a run's shards run, and what seeds them."""

    group: Group
    devices: list[torch.device]  # of this process
    mesh: Mesh | None  # if batches are cut
    seed: int
    prediction_seed: int  # new for each `predict`, or sampling twice would give the same twice
    offloads: bool  # activations that do not fit go to host memory


class Runner:
    """Runs the batches of one `fit`, `validate`, `test` or `predict`. The strategy holds it as `runner`."""

    batch: Batch
    _key, _place, _loader = (), (0, 0), 0  # of the batch under way
    skipped = False  # whether a backward pass of this batch was dropped for not being finite

    def __init__(self, trainer: pl.Trainer, layout: Layout, watchdog: Watchdog, skip_nonfinite: bool) -> None:
        self.trainer, self.layout, self.watchdog, self.skip_nonfinite = trainer, layout, watchdog, skip_nonfinite
        self.group, self.device = layout.group, layout.devices[0]
        self.module = trainer.lightning_module
        self.uses = hooks.Uses(trainer)
        self.carry = ResumeState(self.module, self.device)
        self.disputed: set[str] = set()  # monitored keys on which the ranks have differed
        self.latch = latch.Latch()
        self.undo = ExitStack()
        self.modes = Modes(self.module, trainer.optimizers, self.undo) if trainer.state.fn == "fit" else None
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        plugin = trainer.precision_plugin
        self._plugin_backward, self._plugin_convert_input = plugin.backward, plugin.convert_input
        internals.replace_method(plugin, "backward", self.backward, self.undo)
        internals.replace_method(plugin, "convert_input", self._convert_input, self.undo)
        hooks.pass_over_empty(trainer, self.undo)
        if self.device.type == "cuda":
            self.undo.enter_context(rnn_dropout.in_layers())
        self._before_hooks = ExitStack()  # what holds while a batch arrives
        self._before_step: tuple | None = None  # what a skipped step is taken back to
        self._statistics: Statistics | None = None
        self._origins: finite.Origins | None = None

    def reseed(self, *key: object) -> int:
        """Steps and hooks draw the same random numbers on every rank, and in a resumed run."""
        seed = derive(self.layout.seed, *key)
        seed_host(seed)
        seed_device(self.device, seed)
        return seed

    # A batch's life

    def expect(self, key: tuple, loader: int, fetcher: Any) -> ExitStack:
        """Wraps Lightning's work on the batch that `key` names."""
        self._key, self._place, self._loader, self.skipped = key, key[1:], loader, False
        self.after_epoch_hooks()
        if internals.takes_iterator(fetcher):  # the step fetches its batches by itself
            self._begin(Batch([], lambda: None, numbered=False))
            self.transferred(None)
        return self._before_hooks

    def _convert_input(self, batch: Any) -> Any:
        """Takes the place of the precision plugin's, which is the first to see what each loop has fetched."""
        return self._plugin_convert_input(self._begin(batch) if type(batch) is Batch else batch)

    def _begin(self, batch: Batch) -> Any:
        self.batch, data = batch, batch.open()
        self._seed = self.reseed(self._key)
        self._weigh_logs(batch.rows or 1)
        return data

    def _weigh_logs(self, rows: int) -> None:
        if (results := internals.results(self.trainer)) is not None:
            results.rows = rows

    def transferred(self, data: Any) -> Any:
        """The data as the start hooks and the step get it, once it is on the device."""
        return data

    def after_start_hooks(self, hook: str) -> None:
        """Called once for each batch, before its step."""

    def before_epoch_hooks(self) -> None:
        """Called before hooks that belong to no batch."""

    def after_epoch_hooks(self) -> None:
        """Called after those, before the next batch and at the end of training."""

    def train(self, arguments: tuple) -> Any:
        self._statistics = None
        if self.skip_nonfinite and self._before_step is None:
            buffers = [(name, buffer.clone()) for name, buffer in self.module.named_buffers()]
            self._before_step = internals.results(self.trainer).copy(), self.carry.snapshot(), buffers
        self._origins = finite.Origins() if torch.is_anomaly_enabled() else None
        assert self.modes is not None
        with self.modes.watching(), offloading() if self.layout.offloads else nullcontext():
            output = self._step("training_step", arguments, self._seed)
        if not self.module.automatic_optimization:
            self.end_step()
        return output

    def evaluate(self, hook: str, arguments: tuple) -> Any:
        self.after_start_hooks(f"on_{hook.removesuffix('_step')}_batch_start")
        if self._statistics is None or self._statistics.changed():
            self._statistics = Statistics(self.module)
        output = self._step(hook, arguments, derive(self.layout.seed, self._loader))
        if self._statistics.changed():
            self._statistics.restore()
        return output

    def _step(self, hook: str, arguments: tuple, noise_seed: int) -> Any:
        batch_state.samples = batch_state.Samples(self.batch.indices, noise_seed) if self.batch.numbered else None
        try:
            step = self._traced if self._origins and hook == "training_step" else getattr(pl.strategies.Strategy, hook)
            return self._call(step, self.trainer.strategy, *arguments)
        finally:
            batch_state.samples = None

    def _traced(self, *arguments: Any) -> Any:
        with self._origins:  # type: ignore[union-attr]
            return pl.strategies.Strategy.training_step(*arguments)

    def _call(self, step: Callable, *arguments: Any) -> Any:
        return step(*arguments)

    def backward(self, loss: Tensor, module: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Takes the place of the precision plugin's, between `on_before_backward` and `on_after_backward`."""
        if self._origins and not self.skip_nonfinite:  # before autograd blames the last line for it
            self._check(loss.detach().sum()[None], self.trainer.global_step, self._place, self.batch.indices)
        parameters = [p for each in self.trainer.optimizers for group in each.param_groups for p in group["params"]]
        earlier = finite.take_gradients(parameters) if self.skip_nonfinite else []
        self._backward(partial(self._plugin_backward, loss, module, optimizer, *args, **kwargs))
        if not self.skipped:
            # With fp16 the scaler expects gradients to overflow, and skips those steps.
            grads = [] if self._scaler is not None else [p.grad for p in parameters if p.grad is not None]
            values = self._probe(loss.detach(), grads)
            check = partial(self._check, values, self.trainer.global_step, self._place, self.batch.indices)
            if self.can_latch():
                self.latch.watch(self.trainer.optimizers[0], values, check)
            else:
                check()
        for parameter, grad in zip(parameters, earlier, strict=False):
            if self.skipped:
                parameter.grad = grad
            elif grad is not None:
                parameter.grad = grad if parameter.grad is None else grad.add_(parameter.grad)

    def _backward(self, backward: Callable[[], None]) -> None:
        backward()

    def end_step(self) -> None:
        """Called once for each training batch, after the optimizer's turn."""
        before, self._before_step = self._before_step, None
        if before is not None and self.skipped:
            logs, carried, buffers = before
            internals.results(self.trainer).replace(logs)
            self.carry.undo(carried)
            for name, values in buffers:
                self.module.get_buffer(name).data = values

    def end_batch(self, topic: str, save: bool = False) -> tuple[int, bool]:
        """Call once the loop has let go of the data and the outputs."""
        return self.agree_on_stop_and_save(topic, save)

    def agree_on_stop_and_save(self, topic: str, save: bool = False) -> tuple[int, bool]:
        """Take one decision on all ranks. Returns the stop signal that any received, and whether any wants to save."""
        return self._agree(topic, save, None)[:2]

    def _agree(self, topic: str, save: bool, report: Any) -> tuple[int, bool, tuple]:
        self.watchdog.progress(topic)
        self._weigh_logs(0)
        own = (self.trainer.should_stop, processes.received, save, report)
        stops, signals, saves, reports = zip(*self.group.all_gather_object(topic, own), strict=True)
        self.trainer.should_stop = any(stops)
        return max(signals), any(saves), reports

    def close(self) -> None:
        """Leave the module as it came."""
        self.latch.release()
        self.undo.close()

    # Losses and gradients that are not finite

    def _probe(self, loss: Tensor, grads: list[Tensor]) -> Tensor:
        return finite.probe(loss, grads, self.device)

    def can_latch(self) -> bool:
        """Whether a training step can leave its check for later. See Note [Finite without waiting]."""
        is_plain = self.module.automatic_optimization and not self.skip_nonfinite and self._scaler is None
        return is_plain and not self._origins and latch.fits(self.trainer.optimizers[0])

    def data_at(self, place: tuple[int, int]) -> Any:
        """A training batch's data, unless the loader cannot go back to it. All ranks call this together."""
        loop: Any = self.trainer.fit_loop
        batch = loop.feed.load_again(*place) or (self.batch if place == self._place else None)
        return None if batch is None else batch.open()

    def check_finite(self) -> None:
        """Called before anything is logged, validated or saved."""
        self.latch.read()

    def _check(self, values: Tensor, step: int, place: tuple, samples: list[int]) -> None:
        loss, *sums = values.tolist()
        if not math.isfinite(loss + sum(sums)):
            self._report(loss, step, place, samples)

    def _report(self, loss: float, step: int, place: tuple, samples: list[int]) -> None:
        """End the run, or say that the batch is skipped."""
        problem = (
            f"The {'gradient' if math.isfinite(loss) else 'loss'} is not finite at step {step} "
            f"(epoch {place[0]}), with the training samples "
            f"{', '.join(map(str, samples[:128]))}{' and more' if len(samples) > 128 else ''}."
        )
        if self._origins and not math.isfinite(loss):
            problem += f" The value {self._origins.latest}."
        if not self.skip_nonfinite:
            error = finite.NotFiniteError(
                f"{problem} The weights are unharmed. Check these samples, lower the learning rate, "
                "or set nonfinite=skip to leave such batches out."
            )
            error.place, error.samples, error.is_traced = place, samples, self._origins is not None
            raise error
        notice(f"{problem} The batch is skipped.")
        self.skipped = True
