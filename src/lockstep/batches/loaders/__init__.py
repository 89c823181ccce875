"""A `Loader` for each kind of data, and what they share. Start with interface.py.

indexed.py    a DataLoader whose data set has indices; with orders.py, jobs.py, samples.py and tensor_rows.py
streams.py    a DataLoader over an IterableDataset; with bookmarks.py
iterables.py  anything else that gives batches
"""
