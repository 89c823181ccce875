wandb:
  _target_: lockstep.loggers.WeightsAndBiases
  save_dir: ${output_dir}  # its files go to wandb/ in here
  project: ${oc.env:WANDB_PROJECT,lockstep}  # the project in W&B
  entity: null  # the team; null is your default
  name: null  # the run's name; null lets W&B choose
  group: ${oc.select:sweep,null}  # the trials of a sweep share one
  tags: []  # labels for the run
  offline: false  # if nobody is logged in or the server is down, it is offline all the same
  log_model: false  # store the best checkpoint as an artifact
