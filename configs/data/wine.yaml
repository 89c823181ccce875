defaults:
  - table
  - _self_

_target_: lockstep_examples.data.wine.Wine
path: null  # the 178 wines that mlxtend ships
target: cultivar
task: classification
