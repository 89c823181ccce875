# @package _global_
defaults:
  - override /model: denoiser
  - override /data: digits
  - override /scheduler: onecycle

monitor: {key: val/psnr, mode: max}
optimizer:
  lr: 1e-2
trainer:
  max_epochs: 4
callbacks:
  pictures:
    draw: {_target_: lockstep_examples.pictures.denoised_digits, _partial_: true}
    rows: 12
