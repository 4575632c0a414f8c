"""Owns what is known of the source's names: lookups, listings, symlinks, and changes to names.

Others hold `Namespace`.
"""
