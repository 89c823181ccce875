_target_: lockstep_examples.models.regression.Regression
hidden: 128
dropout: 0.1
