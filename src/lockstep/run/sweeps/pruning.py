"""Ends a search's trial that is doing poorly."""

import warnings
from typing import Any

import hydra
import optuna

from lockstep.lightning_api import pl
from lockstep.messages import notice
from lockstep.run.sweeps import study


class Pruning(pl.Callback):
    """Rank 0 reports each validation to the study. On its verdict all ranks stop, as they do for early stopping."""

    def __init__(self, key: str, study: str, trial: int, pruner: dict[str, Any]) -> None:
        self.key, self.study, self.trial, self.pruner = key, study, trial, pruner
        self.validations = 0

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking or self.key not in trainer.callback_metrics:
            return
        ending = trainer.should_stop or trainer.global_step == trainer.max_steps
        ending |= trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        poor = trainer.is_global_zero and self._report(float(trainer.callback_metrics[self.key]), ending)
        self.validations += 1
        if trainer.strategy.broadcast(poor):
            notice("Pruned: this trial is behind the earlier ones.")
            trainer.should_stop = True

    def _report(self, value: float, ending: bool) -> bool:
        pruner = hydra.utils.instantiate(self.pruner)
        loaded = optuna.load_study(study_name=study.NAME, storage=study.storage(self.study), pruner=pruner)
        trial = optuna.Trial(loaded, self.trial)
        with warnings.catch_warnings(action="ignore"):  # a resumed trial may report a validation again
            trial.report(value, self.validations)
        if ending or not trial.should_prune():
            return False
        trial.set_user_attr("pruned", True)
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"validations": self.validations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.validations = state["validations"]
