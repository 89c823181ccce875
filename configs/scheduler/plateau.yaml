_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
_partial_: true
mode: ${monitor.mode}  # min or max
factor: 0.5  # what the rate is multiplied by
patience: 10  # epochs without a better monitor.key before that happens
