_target_: lockstep_examples.models.diffusion.Diffusion
channels: 32
steps: 50  # from a picture to pure noise
