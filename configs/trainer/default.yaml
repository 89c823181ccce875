# But for `gpus`, these are the arguments of Lightning's Trainer. Add any other with +trainer.NAME=VALUE.
gpus: null  # per node: a count, a list of indices, -1 for all, 0 for the CPU; null takes one GPU if there is one
accelerator: auto
devices: null
num_nodes: 1
max_epochs: 10
max_steps: -1
max_time: null  # DD:HH:MM:SS
precision: 32-true  # or 64-true, bf16-mixed, 16-mixed
deterministic: false
sync_batchnorm: false  # BatchNorm over the whole batch, on CPUs too
accumulate_grad_batches: 1
gradient_clip_val: null
limit_train_batches: null
limit_val_batches: null
limit_test_batches: null
val_check_interval: null
check_val_every_n_epoch: 1
log_every_n_steps: 50
enable_model_summary: false
