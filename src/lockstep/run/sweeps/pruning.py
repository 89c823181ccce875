"""Ends a search's trial that is doing poorly."""

import warnings

import optuna

from lockstep import notice
from lockstep.config import objects
from lockstep.lightning_api import pl
from lockstep.run.sweeps import study
from lockstep.run_folder.plain import Config


class Pruning(pl.Callback):
    """Rank 0 reports each validation to the study. On its verdict all ranks stop, as they do for early stopping."""

    def __init__(self, key: str, study: str, trial: int, pruner: Config) -> None:
        self.key = key
        self.study_path = study
        self.trial = trial
        self.pruner = pruner
        self.validations = 0

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking or self.key not in trainer.callback_metrics:
            return
        is_pruned = False
        if trainer.is_global_zero:
            is_pruned = self._report(float(trainer.callback_metrics[self.key]), _is_ending(trainer))
        self.validations += 1
        if trainer.strategy.broadcast(is_pruned):
            notice("Pruned: this trial is behind the earlier ones.")
            trainer.should_stop = True

    def _report(self, value: float, is_ending: bool) -> bool:
        """Tell the study this value, and return whether the trial is to stop."""
        pruner = objects.instantiate("hparams_search.pruner", self.pruner)
        loaded = optuna.load_study(study_name=study.NAME, storage=study.storage(self.study_path), pruner=pruner)
        trial = optuna.Trial(loaded, self.trial)
        if trial.user_attrs.get("pruned"):  # in an earlier fit of this run
            return True
        with warnings.catch_warnings(action="ignore"):  # a resumed trial may report a validation again
            trial.report(value, self.validations)
        if is_ending or not trial.should_prune():
            return False
        trial.set_user_attr("pruned", True)
        return True

    def state_dict(self) -> dict[str, int]:
        return {"validations": self.validations}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.validations = state["validations"]


def _is_ending(trainer: pl.Trainer) -> bool:
    """Whether this validation is the last anyway, so that pruning would save nothing."""
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return trainer.should_stop or trainer.global_step == trainer.max_steps or (trainer.is_last_batch and is_last_epoch)
