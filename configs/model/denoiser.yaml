_target_: lockstep_examples.models.denoiser.Denoiser
channels: 16  # the width of the network
sigma: 0.2  # the strength of the noise
