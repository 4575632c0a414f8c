"""The edge to the kernel: it owns the connection, and turns requests into calls on `Vfs`.

The daemon holds `Fuse`, and the `Session` that it runs on.
"""

import os
import sys

# A manylinux wheel carries pyfuse3 here, where it cannot overwrite one that the user has installed.
if os.path.isdir(_bundled := os.path.join(os.path.dirname(__file__), "bundled")):
    sys.path.insert(1, _bundled)  # the first entry tells how this process was started
