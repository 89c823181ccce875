csv:
  _target_: lockstep.loggers.History
  save_dir: ${output_dir}  # where metrics.csv goes
