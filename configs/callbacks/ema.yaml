# The default callbacks, and a moving average of the weights, which is validated, tested and stored.
defaults:
  - default
  - _self_

ema:
  _target_: lockstep.callbacks.EMA
  decay: 0.999
