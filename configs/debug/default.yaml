# @package _global_
# One epoch, with autograd's checks on, and all the time you need in a debugger.
timeout: null
data:
  num_workers: 0
trainer:
  max_epochs: 1
  detect_anomaly: true
