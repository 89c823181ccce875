defaults:
  - _self_
  - model: denoiser
  - data: digits
  - optimizer: adamw
  - scheduler: none
  - strategy: auto
  - trainer: default
  - callbacks: default
  - logger: csv
  - experiment: denoiser
  - hparams_search: null
  - debug: null

name: null  # of the folder under outputs/; the default is the experiment's
seed: 0
output_dir: null  # a new folder under outputs/
ckpt_path: null  # weights to fine-tune from
resume: false  # continue the run in output_dir
timeout: 300  # seconds without progress before the run is ended; null waits for ever
compile: false
nonfinite: stop  # or skip: what to do with a batch whose loss or gradient is NaN or infinite
strict: false  # stop, instead of warning, at a value that depends on how the batch is cut
rehearse: true  # try each kind of step on a few rows first; false for a step with outside effects
parallel_trials: null  # with -m: how many trials run side by side, each on devices of its own

# Picks the best checkpoint, and steers early stopping and the plateau scheduler.
monitor:
  key: val/loss
  mode: min

# Shared by every data module, so that an experiment's values survive another `data=`.
data:
  batch_size: 128  # the global batch, under every strategy
  shards: null  # one per device, unless pinned here; auto takes as few as fit in memory
  num_workers: 0
  split_seed: 0
  drop_last: null  # true leaves out the last training batch of an epoch if it is short
  folds: null  # cross-validation: the number of folds,
  fold: null  # and the one that validates, counted from 0
