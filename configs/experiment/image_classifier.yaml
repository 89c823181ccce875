# @package _global_
defaults:
  - override /model: image_classifier
  - override /data: image_folder
  - override /scheduler: onecycle

monitor: {key: val/accuracy, mode: max}
data:
  batch_size: 32
optimizer:
  lr: 1e-3
trainer:
  max_epochs: 15
  log_every_n_steps: 10
callbacks:
  pictures:
    draw: {_target_: lockstep_examples.pictures.confusion_matrix, _partial_: true}
    rows: 2000000  # all of them
    every_n_epochs: 5
