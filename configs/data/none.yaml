{}  # for a model that has its own train_dataloader
