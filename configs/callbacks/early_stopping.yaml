early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: ${monitor.key}  # the key to watch
  mode: ${monitor.mode}  # min or max
  patience: 5  # validations without an improvement before the run stops
  min_delta: 0.0  # the least change that counts as one
