"""`train.py -m`: grids and searches."""
