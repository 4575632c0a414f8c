"""Owns restarts: jobs outlive the daemon, whether it is upgraded or killed.

The keeper (keeper/) supervises the daemon and holds its descriptors. `Checkpoint` keeps the facts
in the journal. The next daemon restores them, and replays the requests that were not answered.
Others hold `Recovery`.
"""
