"""Pictures: finding them, checking them, opening them upright and in RGB, and splitting them.

`ClassFolders` is the base of a data module for pictures that lie in a folder for each class. `bundled_digits` gives the
digits that come with Lockstep, and `read_idx` reads MNIST's files.
"""

from lockstep_data.pictures.class_folders import ClassFolders, Sample
from lockstep_data.pictures.digits import bundled_digits, read_idx
from lockstep_data.pictures.listing import Folder, list_files, list_pictures, unlabelled_pictures
from lockstep_data.pictures.picture import Picture, read_header, settle_bits
from lockstep_data.pictures.splits import split_pictures

__all__ = [
    "ClassFolders",
    "Folder",
    "Picture",
    "Sample",
    "bundled_digits",
    "list_files",
    "list_pictures",
    "read_header",
    "read_idx",
    "settle_bits",
    "split_pictures",
    "unlabelled_pictures",
]
