defaults:
  - table
  - _self_

_target_: lockstep_examples.data.auto_mpg.AutoMPG
path: null  # the 392 cars that mlxtend ships
target: mpg
