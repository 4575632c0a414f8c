"""Where the bytes come from: the source, through named calls that run in threads."""
