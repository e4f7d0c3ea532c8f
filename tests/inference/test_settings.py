"""The default thread count."""

from longwise import limits
from longwise.inference.settings import Settings


def test_the_default_thread_count_follows_the_cpu_limit(monkeypatch):
    """loky takes the minimum of the affinity mask, the cgroup quota and this variable."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert Settings().threads == 1


def test_the_default_thread_count_is_within_the_limit(monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: limits.MAX_THREADS + 1)
    assert Settings().threads == limits.MAX_THREADS
