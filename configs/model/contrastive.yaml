_target_: lockstep_examples.models.contrastive.SimCLR
channels: 16
features: 256
temperature: 0.5
jitter: 0.15  # how far a view is distorted
