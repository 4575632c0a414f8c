"""How other processes reach a daemon: its control socket, and its Prometheus port.

A daemon holds the `Server`, which owns the socket, checks each caller and runs a `Command`. The
command line uses `client`. What a command does belongs to `admin`.
"""
