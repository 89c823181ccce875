"""Connects Lightning's loops to the engine, for batches that are cut."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.batches.randomness import derive
from lockstep.batches.shards import Batch
from lockstep.distributed import gradients
from lockstep.engine import sync_points
from lockstep.engine.backward import BackwardPolicy
from lockstep.engine.context import current
from lockstep.engine.executor import Executor, Options, Result
from lockstep.engine.findings import Finding, Findings
from lockstep.engine.manual import ManualOptimization
from lockstep.engine.steps import Step
from lockstep.lightning_api import is_overridden, pl
from lockstep.merging.logs import Log, snapshot
from lockstep.messages import notice
from lockstep.trainer import hooks, internals
from lockstep.trainer.cut_hooks import RankHooks
from lockstep.trainer.results import step_log
from lockstep.trainer.runner import Runner


class CutRunner(Runner):
    """Describes each of Lightning's steps to the engine's executor, and gives the results back to the loops."""

    engine_class = Executor

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        strategy: Any = self.trainer.strategy
        self._result = Result(self.layout.shard_count)
        self._strategy = strategy
        self._readers: dict[str, bool] = {}
        self.told = Findings(strategy.findings, strategy.strict, strategy.pinned_shards == self.layout.shard_count)
        options = Options(
            ordered=self.layout.ordered,
            rehearse=strategy.rehearse,
            whole_batch_norm=strategy.sync_batchnorm,
            cuts_finer=strategy.auto_shards,
            overlaps=not is_overridden("backward", self.module),
        )
        self.engine = self.engine_class(self.module, self.layout.devices, self.group, self.watchdog, self.told, options)
        self._hooks = RankHooks(self.trainer, self.engine)
        devices = len(self.layout.devices) * self.group.size
        if self.device.type == "cuda" and (strategy.pinned_shards or 0) > devices:
            notice(
                f"{strategy.pinned_shards} pinned shards run in turn on {devices} GPU(s), which can take several times "
                "as long as one shard on each. Pin no more than the devices that you will use.",
                once=True,
            )

    @property
    def skipped(self) -> bool:  # type: ignore[override]
        return self.engine.backward is not None and self.engine.backward.skipped

    def begin(self, batch: Batch, key: tuple, loader: int) -> Any:
        self.batch, self._key, self._loader, self._seed = batch, key, loader, self.reseed(key)
        return None if batch.whole is None else self._transfer(self.module, self.device, batch.whole, loader)

    def train(self, arguments: tuple, outputs_wanted: bool, last: bool) -> Any:
        manual = None if self.module.automatic_optimization else self._manual_optimization()
        policy = BackwardPolicy(
            not_finite=partial(self.not_finite, self.trainer.global_step),
            latch=partial(self.latch.watch, self.trainer.optimizers[0]) if self.can_latch() else None,
            expects_overflow=self._scaler is not None,
            around_manual=self._around_backward,
        )
        options = {"outputs_wanted": outputs_wanted, "last": last, "manual": manual, "policy": policy}
        result = self._run("training_step", arguments, self._seed, **options)
        if manual is not None:
            return result.output
        if result.loss is None:
            self.assign_gradients()  # Lightning runs no backward now, but earlier batches may have left gradients
            return None
        return {**result.output, "loss": result.loss} if isinstance(result.output, Mapping) else result.loss

    def evaluate(self, hook: str, arguments: tuple, outputs_wanted: bool, from_all_ranks: bool = False) -> Any:
        noise_seed = derive(self.layout.seed, self._loader)
        result = self._run(
            hook, arguments, noise_seed, outputs_wanted=outputs_wanted, outputs_of_all_ranks=from_all_ranks
        )
        self.predictions = result.outputs_of_all_ranks if from_all_ranks and self.group.size > 1 else result.output
        return result.output

    def _run(self, hook: str, arguments: tuple, noise_seed: int, **options: Any) -> Result:
        data = getattr(self.trainer, "datamodule", None)
        step = Step(
            hook,
            arguments,
            self._loader,
            self._seed,
            noise_seed,
            transfer=lambda module, device, data: self._transfer(module, device, data, self._loader),
            precision=internals.precision_context(self.trainer, hook),
            make_log=partial(_step_log, hook),
            scale=self._scale,
            others={} if data is None else {"self.trainer.datamodule": vars(data)},
            before_rehearsal=self.check_finite,
            around_rehearsal=self._rehearsing,
            keeps_own_rows=self.group.size > 1 and self._has_readers(hook),
            settings=[group for optimizer in self.trainer.optimizers for group in optimizer.param_groups],
            backward=lambda module, loss, *args, **kwargs: module.backward(loss, *args, **kwargs),
            **options,
        )
        # 64-true sets the default dtype for the whole process, so it must outlast every thread.
        with internals.default_dtype(self.trainer):
            self._result = result = self.engine.run(step, self.batch)
        self._strategy.shard_count = max(self._strategy.shard_count, result.shard_count)
        self._add_logs(result.logs)
        self.reseed(self._key, "after")
        return result

    def _has_readers(self, hook: str) -> bool:
        if hook not in self._readers:
            self._readers[hook] = bool(
                hooks.readers(self.trainer, hook.removesuffix("_step").replace("training", "train"))
            )
        return self._readers[hook]

    @contextmanager
    def _rehearsing(self) -> Iterator[None]:
        """A rehearsal logs no pictures, and stops no run."""
        trainer: Any = self.trainer
        loggers, should_stop = trainer.loggers, trainer.should_stop
        trainer.loggers = [_Muted(logger) for logger in loggers]
        try:
            yield
        finally:
            trainer.loggers, trainer.should_stop = loggers, should_stop

    def _add_logs(self, logs: list[Log]) -> None:
        results = internals.results(self.trainer)
        for log in logs:
            value = log.value
            if value is not None:
                value = snapshot(value) if isinstance(value, Tensor) else float(value)
            results.add(log.key, value, log.batch_size or self.batch.rows)

    def _scale(self, loss: Tensor, weight: float) -> Tensor:
        factor = weight / self.trainer.accumulate_grad_batches
        loss = loss if factor == 1 else loss * factor
        return loss if self._scaler is None else self._scaler.scale(loss)

    def _manual_optimization(self) -> ManualOptimization:
        wrappers = self.module.optimizers()
        optimizers = [*(wrappers if isinstance(wrappers, list) else [wrappers]), *self.trainer.optimizers]
        return ManualOptimization(
            self.module, optimizers, [each.scheduler for each in self.trainer.lr_scheduler_configs]
        )

    def assign_gradients(self) -> None:
        gradients.assign(self.engine.main.parameters, self._result.gradients)
        self._result.gradients = []

    def _around_backward(self, loss: Tensor, assign: Callable[[], None]) -> None:
        """The shards have run their backward pass. The sum arrives between Lightning's usual hooks."""
        plugin = self.trainer.precision_plugin
        loss = plugin.pre_backward(loss, self.module)
        assign()
        plugin.post_backward(loss, self.module)

    def all_gather(self, tensor: Tensor, sync_grads: bool) -> Tensor:
        """In a step, the whole batch's rows. They have gradients whatever `sync_grads` says, as on one device."""
        context, ranks = current(), self.group.size
        if context is None or context.in_hook:
            gathered = super().all_gather(tensor, sync_grads)
            if context is None and ranks > 1:
                self.check_not_whole("all_gather", gathered)
            return gathered
        if tensor.ndim == 0:
            return tensor if ranks == 1 else sync_points.gather(context, tensor[None], "all_gather")
        rows = sync_points.gather(context, tensor, "all_gather")
        return rows if ranks == 1 else rows[None]

    def check_not_whole(self, method: str, by_rank: Tensor) -> None:
        if by_rank.any() and all(torch.equal(own, by_rank[0]) for own in by_rank[1:]):
            problem = f"got the same values from all {len(by_rank)} ranks, so each sample counts {len(by_rank)} times"
            remedy = "Lists, totals and metrics on the module already hold all ranks' samples. Remove the call."
            self.told.tell(Finding(f"{method} outside a step", problem, remedy, pinning_helps=False))

    def batch_hooks(self, name: str) -> AbstractContextManager:
        return (
            nullcontext() if self.group.size == 1 else self._hooks.recording(name, self.batch, self._seed, self._result)
        )

    def take_hook_report(self) -> Any:
        return self._hooks.take()

    def replay_hook_reports(self, reports: list[Any]) -> None:
        if reports:
            with internals.default_dtype(self.trainer):
                self._add_logs(self._hooks.replay(reports))

    def state(self) -> dict[str, Any]:
        learner = self.engine.learner
        return {
            "counts_meet": learner.stored | {hook: known.plan.counts_meet for (hook, _), known in learner.known.items()}
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.engine.learner.stored = state.get("counts_meet", {})

    def close(self) -> None:
        super().close()
        self.engine.close()


class _Muted:
    """A logger that has the real one's folders and names, and accepts any call."""

    def __init__(self, logger: Any) -> None:
        self._logger, self._dummy = logger, pl.loggers.logger.DummyLogger()

    def __getattr__(self, name: str) -> Any:
        is_action = name == "experiment" or callable(getattr(self._logger, name))
        return getattr(self._dummy if is_action else self._logger, name)


def _step_log(hook: str, metric: str | None, *args: Any, **options: Any) -> Log:
    """Only a metric among the modules can be logged."""
    return step_log(hook, None if metric is None or metric.startswith("self") else metric, *args, **options)
