"""Answering peers: who may ask, and an answer in time whatever the source does."""

import time

import trio

from cachefs.model import Spawn, Who
from cachefs.peers import wire
from cachefs.peers.listener import Question, Reply
from cachefs.peers.outbound import Outbound
from cachefs.peers.stock import Found, Stock
from cachefs.peers.wire import Answer, Ask, Verdict

# Well before the asker's nginx takes us for hung.
_ANSWER_SECONDS = 0.7
# The work goes on after that, for the asker's next try.
_WORK_SECONDS = 10.0
_MAX_WORK = 2048


class Server:
    """Owns the peers' questions that are being answered."""

    def __init__(self, outbound: Outbound, is_shared: bool, stock: Stock, spawn: Spawn) -> None:
        self._key, self._tree, self._is_shared = outbound.key, outbound.tree, is_shared
        self._membership, self._origin = outbound.membership, outbound.origin
        self._stock, self._spawn = stock, spawn
        self._working = 0
        self.sent_bytes = 0

    async def reply(self, question: Question) -> Reply:
        if not self._key.accepts("ask", question.body, question.proof):
            return Reply(403)
        try:
            ask = Ask.decode(question.body)
        except ValueError:
            return Reply(422)
        verdict, found = await self._answer(ask, question.http_range)
        answer = Answer(verdict, [each and each.digest for each in found], self._stock.load)
        sent = [(want, each) for want, each in zip(ask.wants, found, strict=False) if each]
        self.sent_bytes += sum(want.length for want, _ in sent)
        parts, cache_file = [each.data for _, each in sent], sent[0][1].cache_file if sent else None
        return Reply(200, answer.encode(self._key, question.proof), parts, cache_file)

    async def _answer(self, ask: Ask, http_range: bytes) -> tuple[Verdict, list[Found | None]]:
        if not abs(time.time() - ask.sent) <= wire.VALID_SECONDS:
            return Verdict.EXPIRED, []
        if ask.tree != self._tree:
            return Verdict.OTHER_TREE, []
        if ask.sender == self._membership.me.name:
            return Verdict.YOURS, []
        if not ask.wants:
            self._membership.note_heard_from(ask.sender)
        is_circular = any(self._origin.is_awaited_from(ask.sender, want) for want in ask.wants)
        if not ask.wants or is_circular or self._working >= _MAX_WORK:
            return Verdict.OK, [None] * len(ask.wants)
        found: list[Found | None] = []
        done = trio.Event()
        self._working += 1
        self._spawn(self._work, ask, http_range, found, done)
        with trio.move_on_after(_ANSWER_SECONDS):
            await done.wait()
        return Verdict.OK if found else Verdict.PENDING, found

    async def _work(
        self, ask: Ask, http_range: bytes, found: list[Found | None], done: trio.Event
    ) -> None:
        # A root-squashed source lets a shared mount read only as one of its users.
        who: Who = ask.who if self._is_shared else None
        try:
            with trio.move_on_after(_WORK_SECONDS), self._origin.serving(ask.wants):
                if ask.wants[0].is_whole_file:
                    found += await self._stock.small_files(who, ask.wants, ask.only_stored)
                else:
                    # The header decides what nginx sends of a file, and only the body is signed.
                    by_name = http_range == wire.http_range(ask.wants)
                    found += await self._stock.parts(who, ask.wants, by_name)
        finally:
            self._working -= 1
            done.set()
