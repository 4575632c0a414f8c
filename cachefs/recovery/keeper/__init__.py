"""The keeper, which holds a mount while it has no daemon, and what both need to work together."""
