"""Automatic optimisation, in which all ranks can skip a batch together."""

from typing import Any

from lockstep.lightning_api import pl
from lockstep.trainer.loops.common import runner_of


class Optimization(pl.loops.optimization.automatic._AutomaticOptimization):
    trainer: Any
    _latest: Any = None  # the result of the step under way

    def run(self, *arguments: Any) -> Any:
        trainer, runner = self.trainer, runner_of(self.trainer)
        output, self._latest = super().run(*arguments), None
        runner.end_step()
        if trainer._logger_connector.should_update_logs and (trainer.loggers or runner.group.size > 1):
            runner.check_finite()  # on every rank, although rank 0 may log alone
        return output

    def _training_step(self, kwargs: Any) -> Any:
        self._latest = super()._training_step(kwargs)
        return self._latest

    def _make_backward_fn(self, optimizer: Any) -> Any:
        lightnings, runner = super()._make_backward_fn(optimizer), runner_of(self.trainer)

        def backward(loss: Any) -> None:
            lightnings(loss)  # type: ignore[misc]
            if runner.skipped:  # as if the step had returned None
                self._latest.loss = None
                runner.end_step()  # now, so that what the optimizer's hooks log is kept

        return lightnings and backward
