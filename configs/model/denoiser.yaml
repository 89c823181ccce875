_target_: lockstep_examples.models.denoiser.Denoiser
channels: 16
sigma: 0.2
