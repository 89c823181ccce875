# @package _global_
defaults:
  - override /model: language_model
  - override /data: text
  - override /scheduler: warmup_cosine

monitor: {key: val/bits_per_byte, mode: min}
data:
  batch_size: 16
optimizer:
  lr: 8e-3
# Counted in steps, because one pass through a large file could take days.
trainer:
  max_epochs: -1
  max_steps: 1000
  val_check_interval: 250
  check_val_every_n_epoch: null
  limit_val_batches: 50
  limit_test_batches: 500
  gradient_clip_val: 1.0
callbacks:
  sample:
    _target_: lockstep_examples.text_sample.TextSample
    dirpath: ${output_dir}
    prompt: ""
    size: 400
    context: ${oc.select:data.length,128}
