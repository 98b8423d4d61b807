"""Semaphores by key, each kept only while it is in use."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary


class KeyedSemaphore:
    def __init__(self, width: int) -> None:
        self._width = width
        self._gates: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def enter(self, key: Hashable) -> AsyncIterator[None]:
        async with self._gates.setdefault(key, asyncio.Semaphore(self._width)):
            yield
