"""The benchmark. Each module that main.GROUPS names has a prepare() and a measure()."""
