"""python -m cachefs.keeper DOOR [NAME=FD]...: the mount's `cachefs` commands run this."""

import os
import sys

from cachefs.keeper import wire
from cachefs.keeper.keeper import Keeper

_door, *_held = sys.argv[1:]
# Python's own exit would wait for a close that hangs on the source.
os._exit(Keeper(_door, wire.descriptors(_held)).run())
