"""The C threads that answer hits, and their wrapper."""
