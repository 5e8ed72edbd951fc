import pytest

from watching import Reports


@pytest.fixture
def reports(ranks, tmp_path):
    """Shortens the ranks' warning time, and collects what they print."""
    reports = Reports(tmp_path)
    ranks.run(reports.start)
    yield reports
    ranks.run(reports.stop)


@pytest.fixture(scope="module", autouse=True)
def new_workers_for_each_file(_instep_pool):
    """A thread that an earlier test left in a rank might end a wait, for all that the watchdog can tell."""
    _instep_pool.close()
