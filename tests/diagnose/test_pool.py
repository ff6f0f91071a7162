"""A fork of a worker takes the death in its place."""

import pytest
from pool_tasks import forking

from flagreg.testing import pool


def test_the_worker_outlives_a_fork_that_aborts_or_hangs():
    def job(worker, _):
        first = worker.call(forking, "returns")
        with pytest.raises(pool.Died, match="Aborted") as abort:
            worker.call(forking, "aborts")
        with pytest.raises(pool.Died, match="had not returned") as hang:
            worker.call(forking, "hangs")
        return abort.value.hung, hang.value.hung, worker.call(forking, "returns") == first

    with pool.Pool(1) as workers:
        assert list(workers.map(job, [0])) == [(0, (False, True, True))]
