# Spans the run, whose length the base module fills in.
_target_: torch.optim.lr_scheduler.OneCycleLR
_partial_: true
max_lr: ${optimizer.lr}  # the peak
pct_start: 0.3  # the share of the run in which the rate rises
