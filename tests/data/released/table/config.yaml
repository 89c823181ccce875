name: regression
seed: 0
output_dir: table
ckpt_path: null
resume: false
timeout: 300
compile: false
nonfinite: stop
monitor:
  key: val/rmse
  mode: min
data:
  batch_size: 16
  shards: 4
  num_workers: 0
  split_seed: 0
  _target_: lockstep_examples.data.table.Table
  path: houses.csv
  target: price
  features: null
  ignore: []
  numeric: []
  categorical: []
  missing:
  - -200
  decimal: null
  encoding: null
  val_fraction: 0.15
  test_fraction: 0.15
model:
  _target_: lockstep_examples.models.regression.Regression
  hidden: 4
  dropout: 0.1
optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 0.1
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  fused: true
scheduler:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  _partial_: true
  mode: min
  factor: 0.5
  patience: 0
strategy: auto
trainer:
  gpus: null
  accelerator: cpu
  devices: null
  num_nodes: 1
  max_epochs: 4
  max_steps: -1
  max_time: null
  precision: 64-true
  deterministic: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  val_check_interval: null
  check_val_every_n_epoch: 1
  log_every_n_steps: 1
  enable_model_summary: false
callbacks:
  checkpoints:
    every_seconds: 180
  progress:
    _target_: lockstep.callbacks.Progress
  pictures:
    _target_: lockstep.callbacks.Pictures
    dirpath: table
    rows: 2000
    every_n_epochs: 50
    draw:
      _target_: lockstep_examples.pictures.predicted_against_true
      _partial_: true
  curves:
    _target_: lockstep.callbacks.Curves
    dirpath: table
  early_stopping:
    _target_: pytorch_lightning.callbacks.EarlyStopping
    monitor: val/rmse
    mode: min
    patience: 25
    min_delta: 0.0
logger:
  csv:
    _target_: lockstep.loggers.History
    save_dir: table
