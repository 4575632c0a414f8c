"""Which request runs which of the admin's commands, and who may send it."""

import functools
import math

from cachefs.admin.admin import Admin
from cachefs.admin.ahead import Part
from cachefs.admin.leaving import Leaving
from cachefs.control.request import Request
from cachefs.control.server import ADMINS, ANYONE, USERS, Command
from cachefs.errors import UserError
from cachefs.preload.lender import Lender
from cachefs.system import mounts
from cachefs.units import Size


def for_admin(admin: Admin) -> dict[str, Command]:
    """Each sees the cache with all the files that were read before it."""

    async def run(command: Command, request: Request) -> object:
        await admin.settle()
        return await command.run(request)

    commands = _admins_commands(admin).items()
    return {name: each._replace(run=functools.partial(run, each)) for name, each in commands}


def _admins_commands(admin: Admin) -> dict[str, Command]:
    return {
        "status": Command(lambda r: admin.status(r.is_admin, "probe" in r.options), ANYONE),
        "users": Command(lambda r: admin.by_user(None if r.is_admin else r.who), USERS),
        "ls": Command(lambda r: admin.ls(r.path, r.who, r.is_admin, r.send_page), USERS),
        "lent": Command(lambda r: admin.lent(), ADMINS),
        "needs": Command(lambda r: admin.needs_since(_since(r)), ADMINS),
        "globs": Command(lambda r: admin.unmatched_globs("search" in r.options), ADMINS),
        "warm": Command(
            lambda r: admin.warm(
                r.paths, r.who, r.progress, bool(r.options.get("share")), _after(r)
            ),
            USERS,
        ),
        "ahead": Command(
            lambda r: admin.follow_order(_size(r), functools.partial(_part, r), r.who, r.progress),
            USERS,
        ),
        "begin": Command(lambda r: admin.begin_job(), USERS),
        "kept": Command(lambda r: admin.list_kept(r.path, r.who), USERS),
        "restore": Command(lambda r: admin.restore(r.path, r.who, r.options.get("id")), USERS),
        "settings": Command(lambda r: admin.settings(), ADMINS),
        "flush": Command(lambda r: admin.flush(r.paths, r.who), ADMINS),
        "verify": Command(lambda r: admin.verify(r.progress), ADMINS),
        "pin": Command(lambda r: admin.pin(r.paths, r.who, r.progress), ADMINS),
        "unpin": Command(lambda r: admin.unpin(r.paths, r.who), ADMINS),
    }


def for_jobs(leaving: Leaving) -> dict[str, Command]:
    return {
        "visit": Command(lambda r: leaving.visit(_pid(r)), ADMINS),
        "claim": Command(lambda r: leaving.claim(_pid(r)), ADMINS),
        "claimants": Command(lambda r: leaving.other_claimants(_pid(r)), ADMINS),
        "leave": Command(lambda r: leaving.leave(_pid(r)), ADMINS),
    }


def for_library(lender: Lender, mount_device: str) -> dict[str, Command]:
    ours = mounts.device_number(mount_device)
    return {
        "lend": Command(lambda r: lender.lend((int(_amount(r, "device")), ours)), ADMINS),
        "settle": Command(lambda r: lender.settle(_amount(r, "seconds")), ADMINS),
    }


def _amount(request: Request, name: str) -> float:
    if not isinstance(amount := request.options.get(name), int | float) or not 0 <= amount < 2**63:
        raise UserError(f"the request's `{name}` is not a number")
    return amount


def _after(request: Request) -> tuple[float, int]:
    match request.options.get("after"):
        case None:
            return math.inf, 0
        case [float(started), int(room)] if started >= 0 and 0 <= room < 1 << 63:
            return started, room
    raise UserError("the request's `after` is not what a report gave")


def _since(request: Request) -> float:
    if not isinstance(since := request.options.get("since"), float):
        raise UserError("the request's `since` is not a time")
    return since


def _size(request: Request) -> Size:
    match request.options.get("size"):
        case [int(fixed), float(share)] if 0 <= fixed < 1 << 63 and 0 <= share <= 1:
            return Size(fixed, share)
    raise UserError("the request's `size` is not a size")


async def _part(request: Request) -> Part:
    line, paths = await request.next_line()
    match line:
        case {"positions": list(at), "taken": int() | None, "forgotten": int(forgotten)}:
            if len(at) == len(paths) and all(isinstance(each, int) for each in at):
                taken = math.inf if line["taken"] is None else line["taken"]
                return Part(
                    list(zip(at, paths, strict=True)), taken, forgotten, bool(line.get("last"))
                )
    raise UserError("the line is not a part of an order")


def _pid(request: Request) -> int:
    if not isinstance(pid := request.options.get("pid", 0), int):
        raise UserError("the request's pid is not a number")
    return pid
