# @package _global_
# The same three batches again and again: the training loss should fall steadily.
# Label smoothing, augmentation and dropout keep it from reaching 0.
trainer:
  max_epochs: 50
  overfit_batches: 3
  log_every_n_steps: 3
