"""What a file's first bytes tell about how it will be used."""

_SQLITE = b"SQLite format 3\0"
_HDF5 = b"\x89HDF\r\n\x1a\n"
_ELF = b"\x7fELF"


def is_written_while_read(head: bytes) -> bool:
    """Such a file is not passed through: its readers must be able to follow any write."""
    return head.startswith(_SQLITE)


def is_read_sparsely(head: bytes) -> bool:
    """A program or library is mapped, and most of its pages are never touched."""
    return head.startswith(_ELF)


def is_program(head: bytes) -> bool:
    return head.startswith((_ELF, b"#!"))


def locks_to_read(head: bytes) -> bool:
    """HDF5 takes a shared flock at every open, which must not cost a trip to the source."""
    return head.startswith(_HDF5)
