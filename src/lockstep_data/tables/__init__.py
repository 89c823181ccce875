"""Tables: CSV, TSV, JSON Lines, Parquet and Excel files, as people save them.

`read_table` turns a file into a `Sheet`, which is columns of text. `Cells` reads those as numbers and labels.
`TableSource` is the base of a data module that reads a table: it splits the rows, and recognises them in a later run.
`FeatureTable` builds on it, and encodes the columns for a model that predicts one of them.
"""

from lockstep_data.tables.cells import Cells
from lockstep_data.tables.classes import class_numbers, fit_classes
from lockstep_data.tables.features import FeatureTable
from lockstep_data.tables.files.layout import Wanted
from lockstep_data.tables.files.read import read_table
from lockstep_data.tables.made_up import docstring_table, order_table
from lockstep_data.tables.names import plain_name
from lockstep_data.tables.sheet import Sheet
from lockstep_data.tables.source import TableOptions, TableSource

__all__ = [
    "Cells",
    "FeatureTable",
    "Sheet",
    "TableOptions",
    "TableSource",
    "Wanted",
    "class_numbers",
    "docstring_table",
    "fit_classes",
    "order_table",
    "plain_name",
    "read_table",
]
