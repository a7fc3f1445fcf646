"""No row repeats within a pass, no held-out text is trained on, and the saved config reproduces the losses."""

import pytest
from launching import ROOT, deepspeed, run
from random_run import check_random_run


@pytest.mark.parametrize("seed", [0, 1])
def test_on_one_rank(job, tmp_path, seed):
    check_random_run(job, tmp_path, seed)


def test_on_two_ranks(job, tmp_path):
    run(deepspeed(2, ROOT / "tests/helpers/random_run.py", job, tmp_path, 3))
