"""A text file of any size, compressed or not, streamed as samples of UTF-8 bytes.

`TextSource` is the base of a data module: it splits the text, and recognises it in a later run. `TextFile` cuts a file
into samples, and `TextStream` is the data set of one split.
"""

from lockstep_data.text.file import TextFile
from lockstep_data.text.source import TextSource
from lockstep_data.text.stream import TextStream

__all__ = ["TextFile", "TextSource", "TextStream"]
