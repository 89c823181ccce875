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
seed: 0  # of the weights, the order of samples and all other random numbers
output_dir: null  # a new folder under outputs/
ckpt_path: null  # weights to fine-tune from
resume: false  # continue the run in output_dir
restarts: 0  # how often to go on from the last checkpoint after a worker has died or stalled
timeout: 300  # seconds in which no rank works before the run is ended; null waits for ever
compile: false  # torch.compile for each direct child of the model
nonfinite: stop  # or skip: what to do with a batch whose loss or gradient is NaN or infinite
strict: false  # stop at a function that lockstep.per_shard cannot run on shards, instead of running it whole
rehearse: true  # check such a function on a few rows at its first call
parallel_trials: null  # with -m: how many trials run side by side, each on devices of its own

monitor:
  key: val/loss  # picks the best checkpoint, and steers early stopping and the plateau scheduler
  mode: min  # min or max: which end of monitor.key is better

# Shared by every data module, so that an experiment's values survive another `data=`.
data:
  batch_size: 128  # the global batch, under every strategy
  shards: null  # one per device; a number pins it, for equal bits; auto moves what does not fit a GPU to host memory
  num_workers: 0  # processes that load batches: for each rank, or for all ranks together if the data is a stream
  split_seed: 0  # chooses the validation and test rows
  drop_last: null  # true leaves out the last training batch of an epoch if it is short
  folds: null  # the number of folds, for cross-validation
  fold: null  # the fold that validates, counted from 0
