import threading

import psutil
import pytest
import torch

from bytelatent.parallel import giving_way
from tests.helpers import wait_until


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_idle_teams_come_and_go_and_change_no_sum(two_threads):
    numbers, teams = torch.rand(2**20), giving_way.IdleTeams()
    total, before = numbers.sum(), thread_ids()
    teams.start()
    wait_until(lambda: len(thread_ids() - before) >= 4)
    theirs = thread_ids() - before
    assert numbers.sum() == total and torch.get_num_threads() == 2
    teams.end()
    wait_until(lambda: len(thread_ids() & theirs) <= len(theirs) - 4)


def test_teams_start_when_threads_lack_cores_and_end_only_once_it_is_calm(two_threads, monkeypatch):
    # In looks of half a second: calm, busy, neither, and calm again.
    waits, calls = iter([0.0, 0.01, 0.3, 0.38, 0.38]), []

    class Looks:
        left = 4

        def wait(self, seconds):
            self.left -= 1
            return self.left < 0

    class Teams:
        def __getattr__(self, name):
            return lambda: calls.append(name)

    own, real = threading.current_thread(), giving_way._seconds_without_a_core
    assert real() >= 0

    def waited():  # An earlier test may have left the process's own watcher running.
        return next(waits) if threading.current_thread() is own else real()

    monkeypatch.setattr(giving_way, "_seconds_without_a_core", waited)
    monkeypatch.setattr(giving_way, "IdleTeams", Teams)
    giving_way._watch(Looks())
    assert calls == ["end", "start", "end", "end"]
