"""Keeping many files open without using up the descriptors that the program may open itself."""

import fcntl
import os
import resource
import threading

_MOST_BEYOND_LIMIT = 16_384
_within_limit: set[int] = set()
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def keep(descriptor: int) -> int:
    """A duplicate to keep until `release`, or -1 if there is no room for one.

    A quarter of the soft limit is used. Further duplicates get numbers beyond it, as far as the hard limit allows: the
    soft limit is raised only while one is made. So the program keeps its limit, and the low numbers for `select`.
    """
    with _lock:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        try:
            if len(_within_limit) < soft // 4:
                _within_limit.add(duplicate := os.dup(descriptor))
                return duplicate
            wanted = soft + _MOST_BEYOND_LIMIT
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
            try:
                return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, soft)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        except (OSError, ValueError):
            return -1


def release(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        _within_limit.discard(descriptor)
        os.close(descriptor)
