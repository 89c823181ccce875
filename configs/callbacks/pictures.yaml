# An experiment adds `draw`, a function of the module and its outputs.
pictures:
  _target_: lockstep.callbacks.Pictures
  dirpath: ${output_dir}
  rows: 16
  every_n_epochs: 1
