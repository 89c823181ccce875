"""A loader for each kind of data, and what they share: the order of samples, collating and workers."""
