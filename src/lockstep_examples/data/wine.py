"""Wine (Aeberhard and Forina, 1991), from the copy that mlxtend ships."""

from lockstep_examples.data.table_bundled import BundledTable


class Wine(BundledTable):
    """The chemistry of 178 wines, and which of three cultivars each was made from."""

    file = "wine.csv"
    names = (
        "alcohol,malic acid,ash,alcalinity,magnesium,phenols,flavanoids,nonflavanoid phenols,proanthocyanins,"
        "color intensity,hue,od280/od315,proline,cultivar"
    )
