"""Reads, writes, locks and listings under --no-fast-path, mostly by the other modules' tests."""

import pytest

from reading.probes import describe
from writing.test_exerciser import (
    test_mixed_reads_writes_truncations_and_mappings_match_a_model,  # noqa: F401
)
from writing.test_open_and_cached_files import (  # noqa: F401
    test_a_handle_works_on_after_its_name_goes,
    test_a_listing_in_progress_undoes_no_append_and_no_unlink,
    test_a_warm_readers_handle_follows_writes_growth_and_truncation,
    test_hdf5s_lock_keeps_a_second_writer_out,
    test_lmdbs_lock_makes_two_writers_take_turns,
    test_readers_see_the_old_or_the_new_file_whole_across_renames,
    test_two_appending_processes_lose_no_record,
)
from writing.test_posix import (  # noqa: F401
    test_a_shared_mapping_reaches_the_source_at_msync_and_at_close,
    test_each_write_is_on_the_source_when_it_returns,
    test_locks_hold_between_processes,
)


@pytest.fixture
def anywhere(site):
    return lambda folder, *flags, **options: site(
        folder, "--no-fast-path", "--ttl", "inf", *flags, **options
    )


@pytest.fixture
def at(anywhere, kit):
    return anywhere(kit)


def test_listings_and_data_match_the_source_and_a_second_read_comes_from_the_cache(at):
    assert at.mount.status()["read_path"] == "python"
    assert describe(at.seen) == describe(at.real)
    assert at.fetched() >= (at.real / "big").stat().st_size
    at.warm("big", "small", "sub/inner")
    assert at.fetched() == 0
