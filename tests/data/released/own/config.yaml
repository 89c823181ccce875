name: denoiser
seed: 0
output_dir: own
ckpt_path: null
resume: false
timeout: 300
compile: false
nonfinite: stop
monitor:
  key: val/rmse
  mode: min
data:
  batch_size: 7
  shards: null
  num_workers: 0
  split_seed: 0
  _target_: own_model.Waves
model:
  _target_: own_model.Net
optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 0.01
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  fused: true
scheduler:
  _target_: torch.optim.lr_scheduler.OneCycleLR
  _partial_: true
  max_lr: 0.01
  pct_start: 0.3
strategy: dp
trainer:
  gpus: null
  accelerator: cpu
  devices: 2
  num_nodes: 1
  max_epochs: 3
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
  curves:
    _target_: lockstep.callbacks.Curves
    dirpath: own
  early_stopping:
    _target_: pytorch_lightning.callbacks.EarlyStopping
    monitor: val/rmse
    mode: min
    patience: 5
    min_delta: 0.0
logger:
  csv:
    _target_: lockstep.loggers.History
    save_dir: own
