"""Makes a Python session take many contexts, as a burst of requests does by chance."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from fastinfer import _c


def burst(session, feed, count):
    barrier, run = threading.Barrier(count), _c.run

    def run_together(*arguments):
        barrier.wait(60)
        return run(*arguments)

    with mock.patch.object(_c, "run", run_together), ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: session.run(None, feed), range(count)))
