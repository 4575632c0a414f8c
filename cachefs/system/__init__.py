"""What Linux offers beyond the standard library: system calls, mounts and processes."""
