# Rises to optimizer.lr, then falls along a cosine. Spans the run, whose length the base module fills in.
_target_: lockstep.schedulers.WarmupCosine
_partial_: true
warmup: 0.05  # a share of the run, or a whole number of steps
eta_min: 0.0  # the rate at the end
interval: step  # or epoch; any scheduler takes this key
