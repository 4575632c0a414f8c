"""The source, the cache disk and what is stored on them."""
