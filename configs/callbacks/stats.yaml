stats:  # logs the speed, the share of time spent waiting for data, the learning rate and the gradient norm
  _target_: lockstep.callbacks.Stats
