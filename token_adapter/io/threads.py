"""Work that runs ahead in threads, in order and in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Source = TypeVar("Source")
Output = TypeVar("Output")


def prefetch(
    work: Callable[[Source], Output], sources: Iterable[Source], threads: int, depth: int = 0
) -> Generator[Output]:
    """Like `map`, with up to `depth` results under way: by default, one more than the threads.

    `sources` is read in the caller's thread. If that fails, the earlier results still come first.
    """
    if not threads:
        yield from map(work, sources)
        return
    pool, futures, remaining = ThreadPoolExecutor(threads), deque[Future[Output]](), iter(sources)
    try:
        while True:
            try:
                futures.append(pool.submit(work, next(remaining)))
            except (Exception, KeyboardInterrupt) as end:
                yield from (future.result() for future in futures)
                if isinstance(end, StopIteration):
                    return
                raise
            while futures and (len(futures) >= (depth or threads + 1) or futures[0].done()):
                yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
