import asyncio
import threading
from concurrent import futures

import pytest

from official_bar.serving import dynamic_batcher
from tests.serving.conftest import TIMEOUT_SECONDS, wait_until


def test_queued_inputs_share_batches_and_the_excess_is_rejected():
  batch_sizes, batches, gate = [], [], threading.Event()
  batcher = dynamic_batcher.DynamicBatcher(4, 6, batch_sizes.append)

  def double_values(values):
    batches.append(values)
    assert gate.wait(TIMEOUT_SECONDS)
    return [2 * value for value in values]

  def submit_request(function, values, expected_queue_size):
    future = pool.submit(asyncio.run, batcher.run(function, values))
    wait_until(
      lambda: batches and batcher.get_queue_size() == expected_queue_size
    )
    return future

  with futures.ThreadPoolExecutor(4) as pool:
    first = submit_request(double_values, [0], 0)
    second = submit_request(double_values, [1, 2], 2)
    failing = submit_request(lambda values: 1 / 0, [9], 3)
    third = submit_request(double_values, [3, 4, 5], 6)
    with pytest.raises(dynamic_batcher.QueueFullError):
      asyncio.run(batcher.run(double_values, [6]))
    gate.set()

  assert batches == [[0], [1, 2, 3, 4], [5]] and batch_sizes == [1, 4, 1]
  results = [future.result() for future in (first, second, third)]
  assert results == [[0], [2, 4], [6, 8, 10]]
  assert isinstance(failing.exception(), ZeroDivisionError)
