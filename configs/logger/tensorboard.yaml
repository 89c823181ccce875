tensorboard:
  _target_: pytorch_lightning.loggers.TensorBoardLogger
  save_dir: ${output_dir}  # the events go to save_dir/name/version
  name: tensorboard  # see save_dir
  version: ""  # empty, so that a resumed run continues its curves
  default_hp_metric: false  # log a placeholder for the hyperparameter page
