# The model, the data and the seed come from the checkpoint. Change them with data=, data.KEY= and model.KEY=.
defaults:
  - strategy: auto
  - trainer: default
  - callbacks: [progress, pictures]
  - logger: csv
  - _self_

name: eval
ckpt_path: ???
output_dir: null  # a new folder under outputs/
timeout: 300  # seconds without progress before the run is ended; null waits for ever
compile: false
strict: false  # stop, instead of warning, at a value that depends on how the batch is cut
rehearse: true  # try each kind of step on a few rows first; false for a step with outside effects
trust: []  # packages whose code the checkpoint's config may call

trainer:
  precision: null  # the checkpoint's
