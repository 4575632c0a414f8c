"""Owns this node's part in a group of nodes that cache as one.

The daemon holds one object, `Peers` in node.py. A fetch goes through origin.py, asking.py and
client.py to this node's nginx, and from there to the owner's. That one hands it to listener.py,
serving.py and stock.py. docs/clusters.md is the manual, and docs/formats.md the wire.
"""
