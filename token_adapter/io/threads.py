"""Work that runs ahead in threads, in order and in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Source = TypeVar("Source")
Output = TypeVar("Output")


def ahead(
    work: Callable[[Source], Output], sources: Iterable[Source], threads: int, most: int = 0
) -> Generator[Output]:
    """Like `map`, with up to `most` results under way: by default, one more than the threads.

    `sources` is read in the caller's thread. If that fails, the earlier results still come first.
    """
    if not threads:
        yield from map(work, sources)
        return
    pool, waiting, left = ThreadPoolExecutor(threads), deque[Future[Output]](), iter(sources)
    try:
        while True:
            try:
                waiting.append(pool.submit(work, next(left)))
            except (Exception, KeyboardInterrupt) as end:
                yield from (one.result() for one in waiting)
                if isinstance(end, StopIteration):
                    return
                raise
            while waiting and (len(waiting) >= (most or threads + 1) or waiting[0].done()):
                yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
