{}  # the checkpoints are written all the same
