"""Owns flock and fcntl locks: among this node's processes, and on the source.

Others hold `Locks`.
"""
