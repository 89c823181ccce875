"""`strategy=fsdp`: what Lightning needs to train a model whose weights are in slices over the ranks.

Start with strategy.py. The slicing itself knows nothing of Lightning, and is in distributed/fsdp/.
"""
