from reading.sites import kit, module_mounts, site, site_on, stock  # noqa: F401
