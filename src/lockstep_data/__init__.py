"""Readers of data files, and the bundled data. A project imports them, so it gets their fixes when it upgrades.

There is a package for each kind of file: `tables`, `pictures`, `boxes` and `text`. Each lists its public names in
`__all__`. The data modules in the examples show how they are used.
"""

from pathlib import Path

from lockstep_data.options import DataOptions

SAMPLE_DATA = Path(__file__).with_name("sample_data")  # its README lists the files and their licences

__all__ = ["SAMPLE_DATA", "DataOptions"]
