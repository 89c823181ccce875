# @package _global_
# Where the time of a few steps goes: a table, and a trace for each rank in output_dir/profile.
trainer:
  max_epochs: 1
  limit_train_batches: 8
  limit_val_batches: 5
  limit_test_batches: 5
  profiler:  # or simple, for the time that each hook takes
    _target_: pytorch_lightning.profilers.PyTorchProfiler
    acc_events: true  # or the table would have only the validation
    table_kwargs: {max_name_column_width: 60}
hydra:
  job:
    env_set:
      KINETO_LOG_LEVEL: 6  # or the profiler prints a line whenever it starts or stops
