"""Records each test's outcome as it comes, so that a timeout loses only the unfinished ones."""

import os

import pytest

from scripts.gpu.turns import record_findings

VALUES_NOT_CHECKED = "ran, but an emulated GPU computes no values to check"
"""The reason with which a test skips its comparison."""

_outcomes: dict[str, str] = {}


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if "PYTEST_XDIST_WORKER" in os.environ:  # its reports reach the main process too
        return
    if report.failed:
        _outcomes[report.nodeid] = "failed"
    elif report.skipped:
        has_run = VALUES_NOT_CHECKED in str(report.longrepr)
        _outcomes[report.nodeid] = "not checked" if has_run else "skipped"
    elif report.when == "setup":
        _outcomes[report.nodeid] = "unfinished"
    elif report.when == "call":
        _outcomes[report.nodeid] = "passed"
    record_findings({"tests": _outcomes})
