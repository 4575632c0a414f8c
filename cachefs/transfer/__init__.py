"""Owns what is fetched and when, and takes writes to the source and then to the cache.

Others hold `Transfers`. It gives each open file the `Fetcher`, `Writer` and `CopyUpdater` of
file/ports.py, and they are all that another way of moving bytes would have to replace.
"""
