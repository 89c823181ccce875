"""The commands, and the stages that train.py and eval.py are made of."""
