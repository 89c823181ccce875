# But for `gpus`, these are the arguments of Lightning's Trainer. Add any other with +trainer.NAME=VALUE.
gpus: null  # per node: a count, a list of indices, -1 for all, 0 for the CPU; null takes one GPU if there is one
accelerator: auto  # auto, cpu or gpu
devices: null  # per node, of that accelerator; instead of gpus
num_nodes: 1  # the number of machines
max_epochs: 10  # -1 for no limit
max_steps: -1  # optimizer steps; -1 for no limit
max_time: null  # a limit on the training time, as DD:HH:MM:SS
precision: 32-true  # or 64-true, bf16-mixed, 16-mixed
deterministic: false  # true, with data.shards pinned, gives the same result bit for bit
sync_batchnorm: true  # false gives BatchNorm one shard at a time: quicker, but it depends on the devices
accumulate_grad_batches: 1  # batches for each optimizer step
gradient_clip_val: null  # the largest norm of the gradient
limit_train_batches: null  # use only this number or fraction of the batches in each epoch
limit_val_batches: null  # the same for a validation
limit_test_batches: null  # the same for the test
val_check_interval: null  # also validate every so many batches, or at this fraction of an epoch
check_val_every_n_epoch: 1  # epochs between validations; null leaves it to val_check_interval
log_every_n_steps: 50  # steps between rows of metrics.csv
enable_model_summary: false  # print a table of the layers
