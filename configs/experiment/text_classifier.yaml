# @package _global_
defaults:
  - override /model: text_classifier
  - override /data: text_table
  - override /scheduler: warmup_cosine

monitor: {key: val/accuracy, mode: max}
data:
  batch_size: 16
optimizer:
  lr: 1e-4
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
  log_every_n_steps: 10
callbacks:
  pictures:
    draw: {_target_: lockstep_examples.pictures.confusion_matrix, _partial_: true}
    rows: 100000
