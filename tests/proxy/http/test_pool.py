"""A pool, with a driver that only keeps its timers."""

import time
from unittest.mock import MagicMock, Mock

from tightbox.proxy.http.http1 import UpstreamHttp1
from tightbox.proxy.http.pool import Pool


def test_a_closed_pool_leaves_no_timer_that_would_keep_its_trial_in_memory():
    driver = Mock()
    pool = Pool(driver, MagicMock(), multiplexed=True)
    idle = Mock(endpoint=UpstreamHttp1(), stream_ids=set(), last_used=time.monotonic())
    pool.servers[Mock()] = idle
    pool.serve()
    driver.after.assert_called_once()
    pool.close()
    driver.after.return_value.cancel.assert_called_once()
