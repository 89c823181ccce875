_target_: torch.optim.SGD
_partial_: true
lr: 1e-2
weight_decay: 0.0
momentum: 0.9
