progress:
  _target_: lockstep.callbacks.Progress
