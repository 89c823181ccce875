# Spans the run, whose length the base module fills in.
_target_: torch.optim.lr_scheduler.CosineAnnealingLR
_partial_: true
eta_min: 0.0  # the rate at the end
