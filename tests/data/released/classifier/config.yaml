name: classifier
seed: 0
output_dir: classifier
ckpt_path: null
resume: false
timeout: 300
compile: false
nonfinite: stop
monitor:
  key: val/accuracy
  mode: max
data:
  batch_size: 16
  shards: null
  num_workers: 0
  split_seed: 0
  _target_: lockstep_examples.data.digits.Digits
model:
  _target_: lockstep_examples.models.classifier.Classifier
  hidden: 1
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
strategy: auto
trainer:
  gpus: null
  accelerator: cpu
  devices: null
  num_nodes: 1
  max_epochs: 2
  max_steps: -1
  max_time: null
  precision: 64-true
  deterministic: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  limit_train_batches: 3
  limit_val_batches: 2
  limit_test_batches: 2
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
    dirpath: classifier
    rows: 32
    every_n_epochs: 1
    draw:
      _target_: lockstep_examples.pictures.labelled_digits
      _partial_: true
  curves:
    _target_: lockstep.callbacks.Curves
    dirpath: classifier
logger:
  csv:
    _target_: lockstep.loggers.History
    save_dir: classifier
