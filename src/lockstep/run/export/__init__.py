"""`lockstep export`."""
