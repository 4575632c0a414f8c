"""The calls of a file system, made from the packages below. It runs with or without a mount.

The edges hold `Vfs`.
"""
