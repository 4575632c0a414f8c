"""Telling cachefs the order in which a job will read. This runs in the job's process, or in `warm`.

A job holds a `Sampler`, which `cachefs.ahead` makes. Its files go to the daemons through a `Feed`,
and admin/ahead.py fetches them. Its byte ranges go to the kernel, through `Ranges`.
"""
