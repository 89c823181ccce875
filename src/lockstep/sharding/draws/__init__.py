"""Random draws on a GPU that equal one device's."""
