"""Semaphores by key, each kept only while it is in use."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary


class KeyedSemaphore:
    def __init__(self, value: int) -> None:
        self._value = value
        self._semaphores: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def enter(self, key: Hashable) -> AsyncIterator[None]:
        async with self._semaphores.setdefault(key, asyncio.Semaphore(self._value)):
            yield
