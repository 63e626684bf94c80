"""Puts a question to every other process of the fleet, and gathers the answers.

The workers of one replica reach each other over Unix sockets, which work while Redis is away. Other
replicas are reached through Redis. Nothing is sent until an operator asks for something.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import DecodeError, Struct, msgpack

from pdproxy.common.tasks import Tasks
from pdproxy.ledger.client import REDIS_ERRORS
from pdproxy.ledger.store import Ledgers
from pdproxy.observe.mailbox import Mailbox, Member

ANSWER_TIMEOUT_S = 1.5
_MAX_OPEN_QUESTIONS = 32
"""A process that is answering this many at once ignores further ones."""


class _Message(Struct):
    sender: str
    body: bytes
    asks: str = ""
    """Set on a question, to a token that its answers repeat in `answers`."""
    answers: str = ""


@dataclass
class Replies:
    bodies: dict[str, bytes] = field(default_factory=dict)
    """By the id of the process that answered."""
    silent: list[str] = field(default_factory=list)
    """The names of the processes that did not answer in time."""
    redis_away: bool = False


class Peers:
    def __init__(
        self, me: Member, ledgers: Ledgers, folder: Path | None, answer: Callable[[bytes], Awaitable[bytes]]
    ) -> None:
        """`folder` is shared by the workers. `answer` raises DecodeError for a question it does not know."""
        self._me = me
        self._mailbox = Mailbox(ledgers, me) if ledgers.client is not None else None
        self._socket = folder / f"{me.worker}.peer" if folder else None
        self._answer = answer
        self._server: asyncio.Server | None = None
        self._waiting: dict[str, asyncio.Queue[_Message]] = {}
        self._tasks = Tasks()

    async def start(self) -> None:
        if self._socket is not None:
            self._server = await asyncio.start_unix_server(self._answer_worker, self._socket)
        if (mailbox := self._mailbox) is not None:
            self._tasks.keep_running(lambda: mailbox.listen(self._on_message), "replica inbox")

    async def close(self, farewell: Callable[[], bytes]) -> None:
        """Leave, and send `farewell()` to the replica that started last, which should stay the longest."""
        if self._server is not None:
            self._server.close()
        await self._tasks.close()
        if self._mailbox is None or not self._mailbox.reachable:
            return
        with suppress(*REDIS_ERRORS):
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                await self._mailbox.leave()
                if heirs := [each for each in await self._mailbox.others() if not self._is_sibling(each)]:
                    heir = max(heirs, key=lambda each: each.started_at)
                    await self._mailbox.send([heir.id], msgpack.encode(_Message(self._me.id, farewell())))

    async def ask(self, question: bytes) -> Replies:
        replies = Replies()
        await asyncio.gather(self._ask_workers(question, replies), self._ask_replicas(question, replies))
        return replies

    def _is_sibling(self, member: Member) -> bool:
        return member.replica == self._me.replica

    # The other workers of this replica

    async def _ask_workers(self, question: bytes, replies: Replies) -> None:
        async def ask_one(path: Path) -> None:
            try:
                async with asyncio.timeout(ANSWER_TIMEOUT_S):
                    reader, writer = await asyncio.open_unix_connection(path)
                    with closing(writer):
                        writer.write(question)
                        writer.write_eof()
                        message = msgpack.decode(await reader.read(), type=_Message)
                replies.bodies[message.sender] = message.body
            except (OSError, DecodeError):
                replies.silent.append(f"{self._me.address} worker {path.stem}")

        if self._socket is not None:
            await asyncio.gather(*map(ask_one, set(self._socket.parent.glob("*.peer")) - {self._socket}))

    async def _answer_worker(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, DecodeError):
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                writer.write(msgpack.encode(_Message(self._me.id, await self._answer(await reader.read()))))
                await writer.drain()

    # Other replicas

    async def _ask_replicas(self, question: bytes, replies: Replies) -> None:
        if (mailbox := self._mailbox) is None:
            return
        replies.redis_away = True
        if not mailbox.reachable:
            return
        token, deadline = secrets.token_hex(8), asyncio.get_running_loop().time() + ANSWER_TIMEOUT_S
        message = msgpack.encode(_Message(self._me.id, question, asks=token))
        answers = self._waiting[token] = asyncio.Queue()
        awaited: dict[str, str] = {}
        try:
            with suppress(*REDIS_ERRORS):  # They include TimeoutError.
                async with asyncio.timeout_at(deadline):
                    others = {
                        each.id: each.name for each in await mailbox.others() if not self._is_sibling(each)
                    }
                    if others:
                        await mailbox.send(list(others), message)
                replies.redis_away, awaited = False, others
                async with asyncio.timeout_at(deadline):  # Anew, since redis-py can swallow a cancellation.
                    while awaited:
                        answer = await answers.get()
                        if awaited.pop(answer.sender, None):
                            replies.bodies[answer.sender] = answer.body
        finally:
            del self._waiting[token]
        replies.silent += awaited.values()

    def _on_message(self, raw: bytes) -> None:
        with suppress(DecodeError):
            message = msgpack.decode(raw, type=_Message)
            if message.answers in self._waiting:
                self._waiting[message.answers].put_nowait(message)
            elif not message.answers and len(self._tasks) <= _MAX_OPEN_QUESTIONS:
                self._tasks.spawn(self._answer_replica(message), "answer a replica")

    async def _answer_replica(self, question: _Message) -> None:
        with suppress(DecodeError, *REDIS_ERRORS):
            body = await self._answer(question.body)
            if question.asks and self._mailbox is not None:
                answer = _Message(self._me.id, body, answers=question.asks)
                await self._mailbox.send([question.sender], msgpack.encode(answer))
