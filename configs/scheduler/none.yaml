{}  # a constant learning rate
