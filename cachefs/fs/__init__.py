"""Names, nodes and handles. Nothing here needs a mount."""
