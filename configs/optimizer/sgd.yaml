_target_: torch.optim.SGD
_partial_: true
lr: 1e-2  # the learning rate, or a schedule's peak
weight_decay: 0.0  # how strongly the weights are drawn to zero
momentum: 0.9  # the decay of the gradient's running sum
