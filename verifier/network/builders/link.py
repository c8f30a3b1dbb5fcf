"""Our standing link to one Builder: a dispatch stream that is opened again whenever it ends."""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from verifier.errors import Unavailable
from verifier.network.builders.directory import Builders
from verifier.network.builders.inbox import KEY_SECONDS, Inbox
from verifier.network.builders.stream import Frame, Outgoing, Stream
from verifier.network.chain.client import Chain
from verifier.network.errors import Advice, BuilderError, Malformed
from verifier.network.hedge import together
from verifier.network.http import describe
from verifier.protocol.dispatch import AssignmentNotice, OpenVerify

FIRST_PAUSE, LONGEST_PAUSE = 0.2, 5.0  # seconds; a hand has about 30 to be raised
REFUSED_PAUSE = 30.0  # the longest, after an ending that the next attempt would only repeat
STEADY_SECONDS = 10  # a stream that lasted this long starts the pauses afresh
MAX_UNCHECKED = 1024  # as many as a Builder keeps for us
MAX_MESSAGE_BYTES = 16 << 10  # an announcement has about 400
MAX_CHECKS_PER_SECOND = 200
ADVICE = {
    "aborted": "another process holds a stream for this operator; only one may run",
    "unauthenticated": "check the chain id, the service key and this Builder's API key",
    "unimplemented": "this Builder serves no dispatch stream",
}

log = logging.getLogger(__name__)


class _Rotated(Exception):
    """Our key has changed, and the stream is bound under the old one."""


class Link:
    def __init__(
        self,
        operator: str,
        chain: Chain,
        builders: Builders,
        deliver: Callable[["Link", OpenVerify | AssignmentNotice], None],
    ) -> None:
        self.operator = operator
        self.problem: BuilderError | None = self._failure("connecting", "not connected yet")
        self._builders, self._deliver = builders, deliver
        self._inbox = Inbox(chain, builders.identity.chain_id, operator)
        self._pending: dict[Outgoing, None] = {}  # not acknowledged yet, in order
        self._stream: Stream | None = None
        self._logged = ""  # the code of the last failure in the log

    def send(self, message: Outgoing) -> None:
        """Now if there is a stream, and on each later one until the Builder acknowledges it."""
        if message not in self._pending:
            self._pending[message] = None
            if self._stream:
                self._stream.send(message)

    def withdraw(self, message: Outgoing) -> None:
        self._pending.pop(message, None)

    async def run(self) -> None:
        pause = FIRST_PAUSE
        while True:
            nonce, started = self._builders.identity.nonce, time.monotonic()
            problem = await self._connect()
            was_steady = not self.problem and time.monotonic() > started + STEADY_SECONDS
            self._report(problem)
            if problem.code == "aborted":  # two processes that hurried would evict each other for ever
                pause = max(pause, LONGEST_PAUSE)
            elif was_steady:
                pause = FIRST_PAUSE
            pause = min(pause, REFUSED_PAUSE if problem.code in ADVICE else LONGEST_PAUSE)
            try:
                async with asyncio.timeout(pause * random.uniform(0.8, 1)):
                    await self._builders.rotated(nonce)
                pause = FIRST_PAUSE
            except TimeoutError:
                pause *= 2

    async def _connect(self) -> BuilderError:
        """Hold one stream for as long as it lasts, and return why it ended."""
        try:
            builder = await self._builders.builder(self.operator, afresh=True)
            async with builder.ingress.stream() as stream:
                await self._hold(stream)
        except _Rotated:
            return self._failure("rotated", "our service key was rotated")
        except BuilderError as error:
            return error
        except Unavailable as error:
            return self._failure("descriptor", f"its descriptor cannot be read: {error}")
        except Exception as error:  # one Builder's stream must never end the others, or the node
            log.exception("the stream to %s failed", self.operator)
            return self._failure("internal", describe(error))
        finally:
            self._stream = None
        raise AssertionError("a stream ends only by an error")

    async def _hold(self, stream: Stream) -> None:
        unchecked: deque[bytes] = deque(maxlen=MAX_UNCHECKED)  # in a flood, the oldest give way
        arrived = asyncio.Event()

        def take(frame: Frame) -> None:
            kept = frame if frame.ByteSize() <= MAX_MESSAGE_BYTES else Frame(cursor=frame.cursor)
            unchecked.append(kept.SerializeToString())  # the frame itself holds all that it was parsed from
            arrived.set()

        async def until_rotated() -> None:
            await self._builders.rotated(stream.identity.nonce)
            raise _Rotated

        self._stream, stream.on_acknowledged = stream, self.withdraw
        for message in list(self._pending):
            if message.service_authorization_nonce == stream.identity.nonce:
                stream.send(message)
        await together(stream.run(take), self._check(stream, unchecked, arrived), until_rotated())

    async def _check(self, stream: Stream, unchecked: deque[bytes], arrived: asyncio.Event) -> None:
        """Apart from the reading of frames, since this may have to wait for the chain."""
        await stream.bound.wait()
        await self._inbox.key()
        self._report(None)
        level = logging.WARNING  # only for the first, so that a Builder cannot fill the log
        while True:
            while unchecked:
                frame = Frame.FromString(unchecked.popleft())
                try:
                    if message := await self._inbox.admit(frame):
                        self._deliver(self, message)
                except Malformed as error:
                    log.log(level, "dropped a message from %s: %s", self.operator, error)
                    level = logging.DEBUG
                stream.acknowledge(frame.cursor)  # a bad one too, or it would come back for ever
                await asyncio.sleep(1 / MAX_CHECKS_PER_SECOND)
            arrived.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(KEY_SECONDS):
                    await arrived.wait()
            await self._inbox.key()

    def _report(self, problem: BuilderError | None) -> None:
        self.problem = problem
        if not problem:
            log.info("the stream to %s is bound", self.operator)
        elif problem.code not in (self._logged, "rotated"):
            advice = f" ({ADVICE[problem.code]})" if problem.code in ADVICE else ""
            log.warning("no stream to %s: %s%s", self.operator, problem, advice)
        self._logged = problem.code if problem else ""

    def _failure(self, code: str, reason: str) -> BuilderError:
        return BuilderError(self.operator, code, reason, Advice.RETRY)
