"""Auto MPG (Quinlan, 1993)."""

from lockstep_examples.data.table_bundled import BundledTable


class AutoMPG(BundledTable):
    """392 cars and their fuel economy."""

    file = "auto_mpg.csv"
