"""Owns each regular file while it is in use: its state, handles, descriptors and cached copy.

Others hold `Files`, and get an `OpenFile` from it. Bytes move behind the interfaces in ports.py.
"""
