"""A thread-safe LRU cache that counts its hits and misses."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class CacheStats(NamedTuple):
    entries: int
    hits: int
    misses: int
    evictions: int


class Cache(Generic[T]):
    """A cache that evicts the least recently used entry when it exceeds `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.RLock()
        self._hits = self._misses = self._evictions = 0
        _all.add(self)

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def find(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if (value := self._entries.get(key)) is not None:
                self._hits += 1
                self._entries.move_to_end(key)
                return value
            self._misses += 1
        value = make()
        with self._lock:
            self._entries[key] = value
            while len(self._entries) > self.capacity:
                self._entries.popitem(last=False)
                self._evictions += 1
        return value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._hits = self._misses = self._evictions = 0

    def stats(self) -> CacheStats:
        return CacheStats(len(self._entries), self._hits, self._misses, self._evictions)


_all: weakref.WeakSet[Cache[Any]] = weakref.WeakSet()


def _unlock_all() -> None:
    """Replace every lock after a fork, since the thread that held one is not in the child."""
    for cache in _all:
        cache._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
