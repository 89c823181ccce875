curves:
  _target_: lockstep.callbacks.Curves
  dirpath: ${output_dir}  # where curves.png goes
