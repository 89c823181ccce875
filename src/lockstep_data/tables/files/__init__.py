"""From a file to a `Sheet`. `read.py` picks the reader for the format."""
