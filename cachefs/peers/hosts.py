"""The group's list, as users give it, and which of its members this node is."""

import errno
import ipaddress
import itertools
import os
import re
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cachefs.errors import cause, tolerate

DEFAULT_PORT = 7377
MAX_MEMBERS = 1024

_MAX_NAMES = 16 * MAX_MEMBERS  # that different entries expand to, if they overlap
_MAX_FILE_BYTES = 4 << 20
_MAX_NAME = 253
_SHOWN_CHARACTERS = 80
_RESOLVERS = 16
_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]*[a-z0-9_])?")
_RANGES = re.compile(r"\[([^\[\]]*)\]")
# An entry with more parts than this is cut, and then refused as too long a name.
_ENTRY = re.compile(rf"(?:\[[^\[\]]*\]|[^,\s]){{1,{2 * _MAX_NAME}}}")
# Another machine's address, one of a family that this kernel lacks, or an IPv6 multicast one.
_NOT_OURS = {errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.EINVAL}
_TOO_MANY = f"a group has at most {MAX_MEMBERS:,} nodes"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Listing(NamedTuple):
    """What --peers says."""

    members: tuple[str, ...]
    me: str | None = None  # if the batch system tells
    my_name: str | None = None  # the batch system's, which need not be a host's


def parse_address(text: str, port: int = DEFAULT_PORT) -> Address:
    """What passes is safe in nginx's configuration as it is."""
    typed, host, digits = text, text.strip().lower(), None
    if match := re.fullmatch(r"\[(.*)\](?::(.*))?", host) or re.fullmatch("([^:]*):([^:]*)", host):
        host, digits = match[1], match[2]
    if digits is not None:
        if not re.fullmatch("[0-9]{1,5}", digits) or not 0 < int(digits) < 65536:
            raise ValueError(f"{_quoted(typed)} has no port from 1 to 65535 after its colon")
        port = int(digits)
    try:
        if re.fullmatch(r"[0-9a-f.]*:[0-9a-f:.]*|[0-9.]+", host):
            if not (number := ipaddress.ip_address(host)).is_unspecified:
                return Address(str(number), port)
        # nginx would take "unix:80" for a socket's path.
        elif _NAME.fullmatch(host := host.removesuffix(".")) and host != "unix":
            if len(host) <= _MAX_NAME and host.encode("idna"):
                return Address(host, port)
    except ValueError:
        pass
    raise ValueError(f"{_quoted(typed)} is not a host name or address")


def parse_list(text: str, port: int = DEFAULT_PORT) -> tuple[str, ...]:
    """HOST:PORT of each member, once. `port` is for the entries that have none."""
    if (text := text.strip()).startswith("@"):
        text = _read_host_file(os.path.expanduser(text[1:]))
    members: dict[str, None] = {}
    names = (name for entry in _distinct_entries(text) for name in _expand(entry))
    for count, name in enumerate(names, 1):
        members[str(parse_address(name, port))] = None
        if len(members) > MAX_MEMBERS:
            raise ValueError(_TOO_MANY)
        if count > _MAX_NAMES:
            raise ValueError(f"its ranges overlap, and come to more than {_MAX_NAMES:,} names")
    if not members:
        raise ValueError("it names no host")
    return tuple(members)


def resolve(members: Sequence[Address]) -> dict[Address, list[str]]:
    """The IP addresses of each, which are none if its name is not known. Blocks."""

    def look_up(member: Address) -> list[str]:
        try:
            found = socket.getaddrinfo(member.host, None, type=socket.SOCK_STREAM)
        except socket.gaierror:
            return []
        return sorted({str(entry[4][0]) for entry in found if not _is_link_local(entry[4][0])})

    with ThreadPoolExecutor(_RESOLVERS) as pool:
        return dict(zip(members, pool.map(look_up, members), strict=True))


def is_local(number: str) -> bool:
    with tolerate(_NOT_OURS), socket.socket(family_of(number)) as probe:
        probe.bind((number, 0))
        return True
    return False


def family_of(number: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in number else socket.AF_INET


def find_self(listed: Sequence[str], told: str | None) -> str:
    members = list(map(parse_address, listed))
    if told:
        host, port = parse_address(told, 0)
        found = [each for each in members if each.host == host and port in (0, each.port)]
        if not found:
            raise ValueError(f"--peer-address {told} is not in the list of --peers")
    else:
        name = socket.gethostname().lower()
        found = [each for each in members if _is_same_name(each.host, name)]
        found = found or [each for each, ips in resolve(members).items() if any(map(is_local, ips))]
        if not found:
            raise ValueError(
                f"this node ({name}) is not in the list of --peers; "
                "add it, or say which it is with --peer-address"
            )
    if len(found) > 1:
        raise ValueError(
            f"this node could be {found[0]} or {found[1]}; say which with --peer-address HOST:PORT"
        )
    return str(found[0])


def _is_same_name(one: str, other: str) -> bool:
    return one == other or one == other.partition(".")[0] or other == one.partition(".")[0]


def _is_link_local(number: object) -> bool:
    """Such an address means nothing without its interface."""
    return str(number).startswith("fe80:")


def _read_host_file(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: {cause(error)}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {_MAX_FILE_BYTES >> 20} MiB")
    # MPI's host files have words such as slots=8.
    return re.sub(r"#[^\r\n]*|[ \t][\w-]+ *= *\S*", "", data.decode("utf-8-sig", "replace"))


def _distinct_entries(text: str) -> Iterator[str]:
    """PBS names a node once for each of its cores."""
    seen = set()
    for match in _ENTRY.finditer(text):
        if match[0] not in seen:
            seen.add(match[0])
            yield match[0]


def _expand(entry: str) -> Iterator[str]:
    """The names in one entry of a Slurm host list, such as rack[1-2]gpu[01-04,09]."""
    if re.match(r"\[[^\]]*:", entry):
        return iter([entry])
    choices, count = [], 1
    for place, part in enumerate(_RANGES.split(entry)):
        choices.append(_numbers(part, entry) if place % 2 else [part])
        count *= len(choices[-1])
        if count > MAX_MEMBERS:
            raise ValueError(_TOO_MANY)
    return map("".join, itertools.product(*choices))


def _numbers(ranges: str, entry: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", span)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"{_quoted(entry)} has a bad range; one looks like gpu[01-16,20]")
        values = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) + len(values) > MAX_MEMBERS:
            raise ValueError(_TOO_MANY)
        numbers += [str(value).zfill(len(match[1])) for value in values]
    return numbers


def _quoted(text: str) -> str:
    return repr(text[:_SHOWN_CHARACTERS]) + "..." * (len(text) > _SHOWN_CHARACTERS)
