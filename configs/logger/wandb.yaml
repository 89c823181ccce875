wandb:
  _target_: lockstep.loggers.WeightsAndBiases
  save_dir: ${output_dir}
  project: ${oc.env:WANDB_PROJECT,lockstep}
  entity: null
  name: null
  group: ${oc.select:sweep,null}  # the trials of a sweep share one
  tags: []
  offline: false  # if nobody is logged in or the server is down, it is offline all the same
  log_model: false  # store the best checkpoint as an artifact
