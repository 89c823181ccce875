tensorboard:
  _target_: pytorch_lightning.loggers.TensorBoardLogger
  save_dir: ${output_dir}
  name: tensorboard
  version: ""
  default_hp_metric: false
