"""Owns this node's part in a group of nodes that cache as one.

`Outbound` in outbound.py asks the peers, and is built before the cache. `Peers` in node.py adds the
half that answers them, and is the one object that the daemon holds.

A fetch goes through origin.py, membership.py and client.py to this node's nginx, and from there to
the owner's. That one hands it to listener.py, server.py and stock.py. docs/clusters.md is the
manual, and docs/formats.md the wire.
"""
