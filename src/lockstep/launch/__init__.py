"""Which devices a run uses, and its worker processes."""
