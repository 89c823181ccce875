defaults:
  - table
  - _self_

_target_: lockstep_examples.data.auto_mpg.AutoMPG
path: null  # the 392 cars that come with Lockstep
target: mpg
