_target_: torch.optim.Adam
_partial_: true
lr: 1e-3  # the learning rate, or a schedule's peak
weight_decay: 0.0  # how strongly the weights are drawn to zero
betas: [0.9, 0.999]  # the decay of the gradient's mean and of its square
fused: true  # one kernel for all weights, which is faster
