# @package _global_
defaults:
  - override /model: vae
  - override /data: digits
  - override /scheduler: onecycle

monitor: {key: val/loss, mode: min}
optimizer:
  lr: 3e-3
trainer:
  max_epochs: 10
callbacks:
  pictures:
    draw: {_target_: lockstep_examples.pictures.reconstructions_and_samples, _partial_: true}
    rows: 12
