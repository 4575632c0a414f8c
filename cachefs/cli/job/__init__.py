"""`cachefs run`. It owns a job's mounts for as long as its command runs.

`session.run` plans them (layout), holds each (lease), runs the command and prints the summary.
"""
