# Each file nests under a key of its own, so that callbacks=[default,early_stopping] keeps them all.
defaults:
  - checkpoints
  - stats
  - progress
  - pictures
  - curves
