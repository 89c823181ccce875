# @package _global_
# Where one epoch spends its time.
trainer:
  max_epochs: 1
  profiler: simple
