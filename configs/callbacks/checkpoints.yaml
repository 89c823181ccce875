checkpoints:
  _target_: lockstep.callbacks.Checkpoints
  dirpath: ${output_dir}/checkpoints
  monitor: ${monitor.key}
  mode: ${monitor.mode}
  every_seconds: 180
