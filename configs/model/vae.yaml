_target_: lockstep_examples.models.vae.VAE
hidden: 400
latent: 20
