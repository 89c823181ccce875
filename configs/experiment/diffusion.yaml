# @package _global_
defaults:
  - override /model: diffusion
  - override /data: digits
  - override /scheduler: onecycle
  - override /callbacks: ema

monitor: {key: val/distance, mode: min}
data:
  batch_size: 64
optimizer:
  lr: 3e-3
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5  # each validation draws as many samples as it has digits
  gradient_clip_val: 1.0
callbacks:
  pictures:
    draw: {_target_: lockstep_examples.pictures.sample_grid, _partial_: true}
    rows: 64
