# @package _global_
# One batch of each stage.
defaults:
  - default

trainer:
  limit_train_batches: 1
  limit_val_batches: 1
  limit_test_batches: 1
