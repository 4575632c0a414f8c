"""The admin socket of a mount, and the commands that it serves."""
