"""python -m cachefs.recovery.keeper DOOR [NAME=FD]...: the mount's `cachefs` commands run this."""

import os
import sys

from cachefs.recovery.keeper import wire
from cachefs.recovery.keeper.keeper import Keeper

_door, *_held = sys.argv[1:]
# Python's own exit would wait for a close that hangs on the source.
os._exit(Keeper(_door, wire.descriptors(_held)).run())
