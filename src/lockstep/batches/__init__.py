"""Loads the same batches, with the same random numbers, on any number of ranks.

loaders/         reads each kind of data: with indices, a stream, or any other iterable
transfer/        moves batches from a loader worker to its rank, and between ranks
randomness.py    seeds; generators.py applies them to the generators that holdings.py finds in a data set
noise.py         `lockstep.randn_like`
comparison.py    checks that the ranks hold the same data
sketches.py      checks that a stored run has the data that it had
fingerprints.py  the hashes for both checks
"""
