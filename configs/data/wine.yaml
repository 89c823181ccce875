defaults:
  - table
  - _self_

_target_: lockstep_examples.data.wine.Wine
path: null  # the 178 wines that come with Lockstep
target: cultivar
task: classification
