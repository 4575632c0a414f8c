"""What the file system asks of the kernel. This base class stands for having no mount."""


class Kernel:
    # Whether a file that skips the page cache can still be mapped (Linux 6.6).
    maps_direct_files = False

    def expire_attrs(self, node: int) -> None:
        """Make the kernel ask for a node's attributes again. This never blocks."""

    async def expire_names(self, names: list[tuple[int, bytes]]) -> None:
        """Make it look up these (folder, name) pairs again. No handler may await this."""

    def is_locked(self, node: int) -> bool:
        return False
