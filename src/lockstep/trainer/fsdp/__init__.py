"""`strategy=fsdp`: what Lightning needs to train a model whose weights are sharded over the ranks."""
