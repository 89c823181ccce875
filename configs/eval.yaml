# The model, the data and the seed come from the checkpoint. Change them with data=, data.KEY= and model.KEY=.
defaults:
  - strategy: auto
  - trainer: default
  - callbacks: [progress, pictures]
  - logger: csv
  - _self_

name: eval  # of the folder under outputs/
ckpt_path: ???  # a checkpoint that train.py wrote
output_dir: null  # a new folder under outputs/
timeout: 300  # seconds in which no rank works before the run is ended; null waits for ever
compile: false  # torch.compile for each direct child of the model
strict: false  # stop at a function that lockstep.per_shard cannot run on shards, instead of running it whole
rehearse: true  # check such a function on a few rows at its first call
trust: []  # packages whose code the checkpoint's config may call

trainer:
  precision: null  # the checkpoint's
