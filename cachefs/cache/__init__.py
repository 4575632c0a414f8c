"""Space, pins, and the bytes of files that are in use."""
