"""The edge to the kernel: pyfuse3 and the FUSE wire format."""
