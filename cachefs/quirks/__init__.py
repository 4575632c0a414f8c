"""Owns all that is special to a file format or a program. Others hold `Quirks`.

To add a format, give it a row in formats.py. If its programs need more than those traits, write a
`Quirk` like hdf5.py, and add it to the list in quirks.py.
"""
