# @package _global_
defaults:
  - override /model: faster_rcnn_small
  - override /data: scenes
  - override /scheduler: onecycle

monitor: {key: val/map, mode: max}
data:
  batch_size: 4
optimizer:
  lr: 3e-4
trainer:
  max_epochs: 6
  log_every_n_steps: 10
callbacks:
  pictures:
    draw: {_target_: lockstep_examples.detection.pictures.draw_boxes, _partial_: true}
    rows: 4
