"""Restarts: all that lets a mount and its jobs outlive the daemon."""
