"""A pytest plugin whose option `--fail-on-skip` reports each skipped test or module as failed."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Treat a skip as a failure.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _convert_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _convert_skip(collector.config, (yield))


def _convert_skip(config, report):
    if report.skipped and config.getoption("--fail-on-skip"):
        report.outcome = "failed"
        report.longrepr = f"Skipped under --fail-on-skip: {report.longrepr}"
    return report
