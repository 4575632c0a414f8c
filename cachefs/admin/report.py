"""What the commands return."""

from typing import Any

# The values are plain, so that they can be sent as JSON. docs/commands.md names the keys.
Report = dict[str, Any]

MAX_LISTED = 1000
