# @package _global_
defaults:
  - override /model: contrastive
  - override /data: digits
  - override /scheduler: onecycle

monitor: {key: val/accuracy, mode: max}
optimizer:
  lr: 1e-2
trainer:
  max_epochs: 20
callbacks:
  pictures:
    draw: {_target_: lockstep_examples.pictures.embedding, _partial_: true}
    rows: 500
    every_n_epochs: 10
