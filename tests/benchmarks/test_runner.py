"""The runner's handling of tasks that fail or hang."""

import dataclasses
import os
import time
from unittest import mock

import pytest

from benchmarks import runner
from tests.support.markers import linux_only


@dataclasses.dataclass(frozen=True)
class Task:
    behavior: str
    memory = 0
    wall_clock = True

    def prepare(self):
        if self.behavior == "exit":
            os._exit(1)
        time.sleep(600 if self.behavior == "hang in prepare" else 0)
        return lambda: time.sleep(600) if self.behavior == "hang in measure" else self.behavior


@linux_only
@pytest.mark.slow
def test_a_crash_or_a_timeout_loses_no_other_result():
    tasks = [*map(Task, ["hang in prepare", "exit", "hang in measure", "succeed"])]
    with mock.patch.dict(os.environ):
        results = dict(runner.run_tasks(tasks, 1, prepare_timeout=8, measure_timeout=2))
    assert "prepare_timeout" in str(results[0])
    assert isinstance(results[1], runner.BrokenExecutor)
    assert "measure_timeout" in str(results[2])
    assert results[3] == "succeed"
