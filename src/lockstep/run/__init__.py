"""The commands, each a list of stages."""
