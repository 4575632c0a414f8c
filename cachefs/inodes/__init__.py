"""Owns what the kernel knows as inodes: their names, their states, and how long each is fresh.

Others hold `Inodes`. Nothing here reads or writes a file's bytes.
"""
