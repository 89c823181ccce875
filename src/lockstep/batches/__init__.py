"""The order of samples, and cutting and loading batches."""
