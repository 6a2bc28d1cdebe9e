"""Files that earlier releases wrote, which are kept beside the repository, still open."""

import json
from pathlib import Path

import pytest

from dtensor_cp import Profile
from dtensor_cp.replay import Workload, replay

RELEASED = Path(__file__).parents[3] / "shared" / "released"


def check_profile(path, saved):
    Profile.load(path).save(saved)
    assert json.loads(path.read_bytes()).items() <= json.loads(saved.read_bytes()).items()


def check_workload(path, saved):
    workload = Workload.load(path)
    assert replay(workload, dry_run=True).operations
    workload.save(saved)
    assert Workload.load(saved) == workload


CHECKS = {".json": check_profile, ".csv": check_workload}


# pytest skips a test that has no parameters, as where the folder is absent.
@pytest.mark.parametrize("path", sorted(RELEASED.glob("**/*.*")), ids=lambda path: path.name)
def test_a_released_file_opens_and_survives_saving(path, tmp_path):
    CHECKS[path.suffix](path, tmp_path / path.name)
