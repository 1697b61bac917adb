"""A fork copies the locks that other threads hold, but not the threads that would release them."""

import os
import threading


class ProcessLock:
    """A re-entrant lock for a module to keep, used as `with lock.own:`. A forked child gets a new one."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.own = threading.RLock()
