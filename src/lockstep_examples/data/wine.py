"""Wine (Aeberhard and Forina, 1991)."""

from lockstep_examples.data.table_bundled import BundledTable


class Wine(BundledTable):
    """The chemistry of 178 wines, and which of three cultivars each was made from."""

    file = "wine.csv"
