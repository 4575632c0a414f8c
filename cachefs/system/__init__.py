"""What Linux offers beyond the standard library: system calls, mounts and processes.

It owns no state of a mount's files and has no one object: each module stands alone.
"""
