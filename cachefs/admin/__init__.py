"""The commands that a running mount takes. The control socket holds `Admin`."""
