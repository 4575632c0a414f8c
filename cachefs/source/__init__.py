"""Owns all calls on the source: their threads, retries and descriptors.

Other packages hold one object, `Source` in source.py, and the `SourceFile`s that it opens.

    queries.py, scans.py      the calls that only look
    opening.py                open and create; source_file.py has the calls on an open file
    mutations.py              changes of names and attributes; protected.py keeps what they destroy
    link.py                   runs each call in a thread, and knows whether the source answers
    paths.py                  reaches a file without following a symlink
    devices.py                what each kind of file system can be trusted for
"""
