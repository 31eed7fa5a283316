import threading

import pytest
import torch

from mmground.utils.threads import side_by_side


@pytest.mark.parametrize("threads", [1, 3])
def test_results_keep_their_order_and_no_thread_stays(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    before, together = set(threading.enumerate()), threading.Barrier(threads, timeout=60)
    assert side_by_side(lambda number: (together.wait(), -number)[1], range(6)) == [0, -1, -2, -3, -4, -5]
    with pytest.raises(ValueError, match="first"):
        side_by_side(int, ["1", "first", "second"])
    assert set(threading.enumerate()) <= before
