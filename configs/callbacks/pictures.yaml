# An experiment adds `draw`, a function of the module and its outputs.
pictures:
  _target_: lockstep.callbacks.Pictures
  dirpath: ${output_dir}  # where val_samples.png and test_samples.png go
  rows: 16  # the samples in a picture
  every_n_epochs: 1  # epochs between pictures
