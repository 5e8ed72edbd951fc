import pytest

from watching import Reports


@pytest.fixture
def reports(ranks, tmp_path):
    """Shortens the ranks' warning time, and collects what they print."""
    reports = Reports(tmp_path)
    ranks.run(reports.start)
    yield reports
    ranks.run(reports.stop)
