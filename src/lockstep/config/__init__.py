"""From the command line to checked settings, and from those to objects."""
