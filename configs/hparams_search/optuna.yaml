# @package _global_
# Optuna searches the intervals and choices on the command line for the best value of monitor.key.
hydra:
  mode: MULTIRUN

hparams_search:
  n_trials: 20  # in all, so raise it to continue a search
  sampler:
    _target_: optuna.samplers.TPESampler
    seed: 0
    n_startup_trials: 5  # drawn at random
    constant_liar: true  # keeps trials that run side by side apart
  pruner:  # null lets every trial finish
    _target_: optuna.pruners.MedianPruner
    n_startup_trials: 4  # that must have finished before any is pruned
    n_warmup_steps: 2  # validations of a trial that are not judged
