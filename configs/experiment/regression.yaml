# @package _global_
defaults:
  - override /model: regression
  - override /data: auto_mpg
  - override /scheduler: plateau
  - override /callbacks: [default, early_stopping]

monitor: {key: val/rmse, mode: min}
data:
  batch_size: 128
optimizer:
  lr: 3e-3
trainer:
  max_epochs: 200
callbacks:
  early_stopping:
    patience: 25
  pictures:
    draw: {_target_: lockstep_examples.pictures.predicted_against_true, _partial_: true}
    rows: 2000
    every_n_epochs: 50
