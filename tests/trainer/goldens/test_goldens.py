"""Training gives what the first release gave, and goes on from its checkpoints."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from oarlock import parameters
from tests.trainer.goldens.runs import RUNS, STOPPED_AT, run

KEPT = Path(__file__).parent / "kept"


@pytest.mark.parametrize("name", RUNS)
def test_a_run_and_its_resume_end_as_recorded(name, tmp_path):
    recorded = dict(parameters.load(KEPT / name / "results.safetensors"))
    # The release gave Optax its biases as matrices, and so Muon treated them as weights.
    if name != "muon":
        assert_close(run(name), recorded)
    resumed = run(name, shutil.copytree(KEPT / name, tmp_path / "run"))
    assert_close(resumed, recorded | {"costs": recorded["costs"][STOPPED_AT + 1 :]})


def assert_close(found, recorded):
    assert list(found) == list(recorded)
    for name, values in recorded.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-5, err_msg=name)
