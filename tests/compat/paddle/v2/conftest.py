import pytest

from oarlock.compat.paddle import v2 as paddle
from oarlock.compat.paddle.trainer_config_helpers.config_parser_utils import reset_parser


@pytest.fixture(autouse=True)
def as_a_new_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reset_parser()
    paddle.init(use_gpu=False, trainer_count=1)
    yield
    paddle.init()
