"""Keeps several ranks one program: rank 0's state is everyone's. See Note [One program]."""
