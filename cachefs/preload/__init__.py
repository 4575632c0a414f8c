"""The daemon's side of the preload library, which is in native/src/preload/.

Other packages hold one object, `Lender` in lender.py:

    table_file.py   the file in memory that holds the shared table
    misses.py       fetches what a job has read from the source itself
    immutables.py   lists the folders whose immutable files a job opens
    writers.py      finds out when a job has stopped writing to a file

Which cache files are on offer is up to cache/loans.py.
"""
