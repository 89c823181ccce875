"""`x[...]` and its kin, as a value (reading.py) and as a target (writing.py).

Rows stay with the shards that have them, so picking rows changes the partition and moves no data.
"""
