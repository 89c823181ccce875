_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
_partial_: true
mode: ${monitor.mode}
factor: 0.5
patience: 10
