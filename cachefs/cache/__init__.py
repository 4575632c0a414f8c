"""Owns the cache folder: its files, their database, the size limit and eviction.

Other packages hold one object, `Cache` in cache.py, which builds these parts from the bottom up:

    store.py, disk.py   the cache files, and the threads that wait for their disk
    spread.py           a store on several disks: member.py, placement.py and copies.py
    ledger.py           the database, with a row for each cache file
    records.py          keeps rows and files in step, under one lock
    catalog.py          the files in use, as the event loop sees them (each an entry.py)
    quota.py            the size limit, and how much of it is used
    evictor.py          frees room, by the rules of eviction.py
    sharing.py          the other caches of this user; budget.py if they share one limit
    space.py            reserves room before a chunk is stored
    intake.py           takes small files in, a batch at a time; arrivals.py has those on their way
    upkeep.py           periodic checks and repairs

A new eviction rule goes in eviction.py. If it needs the files in another order, add the query to
ledger.py and use it in `Evictor._victims`. `scripts/simulate` gives its hit rates.
"""
