"""Owns who may do what with cached data. The kernel checks nothing, so the source decides.

Others hold `Access`.
"""
