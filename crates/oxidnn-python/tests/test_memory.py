"""Plans stay small, and running out of memory is an exception."""

import subprocess
import sys

import numpy as np
import pytest

import oxidnn
from oxidnn import _native, _plans

UNDER_A_CAP = """
import resource, numpy as np, oxidnn
signal, row = np.ones((1, 1, 160_000), np.float32), np.ones((1, 1 << 24), np.float32)
oxidnn.avg_pool(signal[..., :8], 2)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (48 << 20),) * 2)
print(np.asarray(oxidnn.avg_pool(signal, 400, stride=1)).mean().round(4))
try:
    oxidnn.softmax(row)
except MemoryError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_under_a_cap_a_moving_average_runs_and_a_large_result_raises():
    run = subprocess.run([sys.executable, "-c", UNDER_A_CAP], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("1.0\nout of memory on cpu")


def test_the_plan_cache_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(_plans, "CACHE", _native.PlanCache(200_000))
    for length in range(3, 100):
        oxidnn.max_pool(np.zeros((1, 1, length), np.float32), 3)
    assert 150_000 < _plans.CACHE.size <= 200_000


def test_the_plan_cache_keeps_keys_apart_that_hash_alike():
    keys = [("axis", -1), ("axis", -2)]
    assert hash(keys[0]) == hash(keys[1])
    cache = _native.PlanCache()
    for key in keys:
        assert cache.get(key) is None
        cache.insert(key, key[1], 0)
    assert [cache.get(key) for key in keys] == [-1, -2]
