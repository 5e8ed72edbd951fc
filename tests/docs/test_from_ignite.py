"""What docs/from-ignite.md says will work together does."""

import pytest

from helpers import free_port, run_python
from manual import ROOT


@pytest.mark.slow
def test_ignites_distributed_helpers_work_beside_instep_under_either_launcher(tmp_path):
    run_python(ROOT / "tests/support/idist_jobs.py", tmp_path, free_port(), env={"OMP_NUM_THREADS": "1"})
