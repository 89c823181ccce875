"""Runs a batch: its shards on this process's devices, then one merge that every rank repeats alike."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lockstep.batches.randomness import derive
from lockstep.batches.shards import Batch
from lockstep.distributed import gradients
from lockstep.distributed.gradients import Grads, Reducer
from lockstep.distributed.watchdog import Watchdog
from lockstep.engine.device_threads import Crew
from lockstep.engine.replicas import Replica
from lockstep.engine.steps import Outcome, ShardReport, Step
from lockstep.lightning_api import pl
from lockstep.merging import attributes, metrics
from lockstep.merging.logs import LogMerger
from lockstep.merging.rules import Merger, weighted_mean
from lockstep.messages import notice
from lockstep.trainer import internals
from lockstep.trainer.runner import Layout, Runner

WATCHED_STEPS = 3  # of each kind, after which plain attributes are trusted


class CutRunner(Runner):
    def __init__(self, trainer: pl.Trainer, layout: Layout, watchdog: Watchdog, skip_nonfinite: bool) -> None:
        super().__init__(trainer, layout, watchdog, skip_nonfinite)
        self.gradients: Grads = []  # of the last batch, until Lightning's backward asks for them
        self.changed_attributes: dict[str, Any] = {}
        self._reducer = Reducer(self.group, self.device, layout.ordered)
        self._merger = Merger(self.device)
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._steps_run: dict[str, int] = {}
        self._hook_calls: dict = {}
        self._logs = LogMerger(layout.shard_count)
        self._build_replicas()

    def _build_replicas(self) -> None:
        self.main = Replica(self.module, self.device)
        self.crew = Crew(self.main, self.layout.devices, self.watchdog, self.layout.ordered)
        self.metrics = metrics.Metrics(self.main)
        if self.is_cut:
            self.crew.equip(self.metrics)

    def begin(self, batch: Batch, key: tuple, loader: int) -> Any:
        """Start on the batch that `key` names. Returns it as hooks see it: this rank's rows, in the user's own type."""
        self.batch, self._key, self._loader, self._seed = batch, key, loader, self.reseed(key)
        if not self.is_cut:
            data = self._transfer(self.module, self.device, batch.shards[0].data, loader)
            batch.shards[0] = batch.shards[0]._replace(data=data)
            return data
        return None if batch.whole is None else self._transfer(self.module, self.device, batch.whole, loader)

    def evaluate(self, hook: str, arguments: tuple, outputs_wanted: bool, from_all_ranks: bool = False) -> Any:
        outcomes, _, _ = self._run(hook, arguments, self.main.buffers(statistics_only=True))
        predicting = from_all_ranks
        outputs = [outcome.output for outcome in outcomes]
        reports, others = self._exchange(hook, outcomes, outputs if predicting and self.group.size > 1 else None)
        self._replay(reports)
        own = self._outputs(hook, outcomes) if outputs_wanted else None
        self.predictions = own
        if predicting and self.group.size > 1:
            everyone = [output for outputs in others for output in outputs]
            self.predictions = self._merger.merge(everyone, [report.rows for report in reports], (hook,))
        return own

    def train(self, arguments: tuple, outputs_wanted: bool, last: bool) -> Any:
        """Step and backward for each shard. `last` says that the optimizer steps after this batch."""
        hook = "training_step"
        buffers = self.main.buffers() if self.is_cut or self.skip_nonfinite else {}
        outcomes, parts, parameters = self._run(hook, arguments, buffers)
        reports, masks = self._exchange(hook, outcomes, gradients.used(parts) if self.group.size > 1 else 0)
        with_loss = [report for report in reports if report.loss is not None]
        if self._finite(with_loss):
            self._replay(reports)
            if buffers:
                self._keep_buffers(list(buffers.values()), outcomes)
        else:
            with_loss, parts, masks = [], [], [0]
        weights: list[float] = [report.rows if report.count is None else report.count for report in with_loss]
        counted = sum(weights) if any(report.count is not None for report in with_loss) else 0
        used = 0
        for mask in masks:
            used |= mask
        factor = self.batch.rows / counted if counted else 1
        self.gradients = self._reducer.reduce(parameters, parts, used, factor, last)
        if not with_loss:
            self.assign_gradients()  # Lightning runs no backward now, but earlier batches of this step may have gradients
            return None
        value = weighted_mean([report.loss for report in with_loss], weights)
        loss = torch.full((), value, dtype=torch.promote_types(parameters[0].dtype, torch.float32), device=self.device)
        output = self._outputs(hook, outcomes) if outputs_wanted else None
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def assign_gradients(self) -> None:
        for parameter, grad in zip(self.main.parameters, self.gradients, strict=True):
            if grad is not None:
                parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)
        self.gradients = []

    def _run(self, hook: str, arguments: tuple, buffers: dict) -> tuple[list[Outcome], list[Grads], list[Tensor]]:
        if self.main.outdated():
            self.crew.close()
            self._build_replicas()
        lists = attributes.containers(self.module) if self.is_cut else {}
        for follower in self.crew.followers:
            follower.follow(lists)
        self._steps_run[hook] = self._steps_run.get(hook, 0) + 1
        before = attributes.fingerprint(self.module) if self.is_cut and self._steps_run[hook] <= WATCHED_STEPS else None
        step = Step(
            hook,
            arguments,
            rows=self.batch.rows,
            noise_seed=self._seed if hook == "training_step" else derive(self.layout.seed, self._loader),
            precision=internals.precision_context(self.trainer, hook),
            transfer=self._move,
            scale=self._scale,
            buffers=buffers,
            lists=lists,
            metrics=self.metrics,
            is_cut=self.is_cut,
        )
        accumulated = gradients.take(self.main.parameters)
        # 64-true sets the default dtype for the whole process, so it must outlast every thread.
        with internals.default_dtype(self.trainer):
            work = self.crew.run(step, self.batch.shards, self.layout.shard_count, self._seed)
        for parameter, grad in zip(self.main.parameters, accumulated, strict=True):
            parameter.grad = grad
        if before is not None:
            self._notice_changes(hook, before)
        if self.is_cut:
            self.reseed(self._key, "after")
        return work.outcomes, work.gradients, self.main.parameters

    def _move(self, replica: Replica, data: Any) -> Any:
        return self._transfer(replica.module, replica.device, data, self._loader) if self.is_cut else data

    def _scale(self, loss: Tensor, share: float) -> Tensor:
        factor = share / self.trainer.accumulate_grad_batches
        loss = loss if factor == 1 else loss * factor
        return loss if self._scaler is None else self._scaler.scale(loss)

    def _exchange(self, hook: str, outcomes: list[Outcome], extra: Any) -> tuple[list[ShardReport], list[Any]]:
        reports = [outcome.report for outcome in outcomes]
        _to_numbers(reports, self.device)
        ranks = self.group.exchange(hook, (reports, extra))
        return [report for reports, _ in ranks for report in reports], [extra for _, extra in ranks]

    def _replay(self, reports: list[ShardReport]) -> None:
        sizes, values = [report.rows for report in reports], {}
        if any(report.calls for report in reports):
            with internals.default_dtype(self.trainer):
                values = self.metrics.replay([report.calls for report in reports], sizes)
        if any(report.appends for report in reports):
            attributes.replay(self.module, [report.appends for report in reports], sizes, self._merger)
        for name in (name for report in reports for name in report.dropped):
            self._warn_of_change(name, None, f"a step writes into self.{name}. With several shards that is not kept")
        if any(report.logs for report in reports):
            results = internals.results(self.trainer)
            for key, value, weight in self._logs.merge([report.logs for report in reports], sizes, values):
                results.add(key, value, weight)

    def _outputs(self, hook: str, outcomes: list[Outcome]) -> Any:
        if not self.is_cut:
            return outcomes[0].output
        outputs, sizes = [each.output for each in outcomes], [each.report.rows for each in outcomes]
        return self._merger.merge(outputs, sizes, (hook,))

    def _finite(self, reports: list[ShardReport]) -> bool:
        what, bad = "loss", [report for report in reports if not math.isfinite(report.loss) and report.count != 0]
        if not bad and self._scaler is None:  # with fp16 the scaler expects overflows, and skips those steps
            # A device adds its shards' gradients as it goes, so only the first is known to be at fault.
            what, bad = "gradient", [report for report in reports if not math.isfinite(report.checksum)][:1]
        if not bad:
            return True
        self.not_finite(what, [report.number for report in bad])
        return False

    @torch.no_grad()
    def _keep_buffers(self, buffers: list[Tensor], outcomes: list[Outcome]) -> None:
        """Shard 0's are kept. It is never empty, and always on rank 0."""
        if self.group.rank == 0:
            for buffer, ended in zip(buffers, outcomes[0].buffers, strict=True):
                buffer.copy_(ended)
        self.group.share(buffers)

    def _notice_changes(self, hook: str, before: dict[str, Any]) -> None:
        after = attributes.fingerprint(self.module)
        for name in after:
            if after[name] != before.get(name):
                self._warn_of_change(name, after[name], f"{hook} changes self.{name}. Each shard does so by itself")

    def _warn_of_change(self, name: str, kind: Any, what: str) -> None:
        if name not in self.changed_attributes:
            self.changed_attributes[name] = kind
            notice(
                f"Warning: {what}, so whatever reads it later depends on the devices. Gather values in a metric or "
                "by appending to a list, change state in on_train_batch_end, and use torch's own generator."
            )

    def batch_hooks(self, name: str) -> AbstractContextManager:
        """Under ddp a batch hook sees one rank's rows, so its logs and metric updates wait for `agree_on_stop_and_save`."""
        if self.group.size == 1 or (results := internals.results(self.trainer)) is None:
            return nullcontext()
        results.held = [] if results.held is None else results.held
        return self.metrics.recording(self.main, None, self._hook_calls)

    def take_hook_report(self) -> Any:
        results, report = internals.results(self.trainer), None
        if results is not None and results.held is not None:
            if results.held or self._hook_calls:
                report = ShardReport(self.group.rank, len(self.batch.own_indices), results.held, self._hook_calls)
            results.held, self._hook_calls = None, {}
        return report

    def replay_hook_reports(self, reports: list[Any]) -> None:
        self._replay(reports)

    def close(self) -> None:
        self.crew.close()


def _to_numbers(reports: list[ShardReport], device: torch.device) -> None:
    """Fetch the losses, checksums and logged values that are still on a GPU, waiting for the GPUs only once."""
    slots: list[tuple[Any, str]] = [(report, name) for report in reports for name in ("loss", "checksum")]
    slots += [(log, "value") for report in reports for log in report.logs]
    if pending := [slot for slot in slots if isinstance(getattr(*slot), Tensor)]:
        numbers = torch.stack([getattr(*slot).to(device, torch.float64) for slot in pending]).tolist()
        for slot, number in zip(pending, numbers, strict=True):
            setattr(*slot, number)
