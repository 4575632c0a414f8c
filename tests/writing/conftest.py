import pytest

from reading.sites import kit, module_mounts, site, site_on, stock  # noqa: F401


@pytest.fixture(params=["plain", "fast", "python"])
def anywhere(request, site_on):  # noqa: F811
    """Call for a Site on each read path, and on the plain disk, which proves the test right.

    Names and attributes never expire here, so nothing that the mount missed is put right later.
    """
    return lambda folder, *flags, **options: site_on(
        request.param, folder, "--ttl", "inf", *flags, **{"slow": False} | options
    )
