_target_: lockstep_examples.models.gan.GAN
channels: 16
latent: 32
