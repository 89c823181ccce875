# @package _global_
defaults:
  - override /model: table_classifier
  - override /data: wine
  - override /scheduler: plateau
  - override /callbacks: [default, early_stopping]

data:
  task: classification
  batch_size: 128
optimizer:
  lr: 3e-3
trainer:
  max_epochs: 100
callbacks:
  early_stopping:
    patience: 15
  pictures:
    draw: {_target_: lockstep_examples.pictures.confusion_matrix, _partial_: true}
    rows: 100000
    every_n_epochs: 50
