# @package _global_
defaults:
  - override /model: classifier
  - override /data: digits
  - override /scheduler: onecycle

monitor: {key: val/accuracy, mode: max}
optimizer:
  lr: 1e-2
trainer:
  max_epochs: 8
callbacks:
  pictures:
    draw: {_target_: lockstep_examples.pictures.labelled_digits, _partial_: true}
    rows: 32
