# @package _global_
defaults:
  - override /model: gan
  - override /data: digits
  - override /optimizer: adam
  - override /scheduler: cosine

monitor: {key: val/distance, mode: min}
data:
  batch_size: 64
optimizer:
  lr: 2e-3
  betas: [0.5, 0.999]
trainer:
  max_epochs: 30
callbacks:
  pictures:
    draw: {_target_: lockstep_examples.pictures.generated_digits, _partial_: true}
    rows: 200
    every_n_epochs: 5
