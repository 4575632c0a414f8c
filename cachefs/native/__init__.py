"""All of the C (in src/, a folder for each job), and what Python holds of it.

Python decides, and the C moves bytes and keeps the facts that a read needs. `FastPath` owns the
threads that read /dev/fuse, and `Index` what they may answer by themselves. The C has one set of
tables, so a process has one of each.
"""
