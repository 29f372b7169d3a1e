import io

from oarlock.trainer import optimizer
from oarlock.trainer.handlers import (
    CSVLog,
    EarlyStopping,
    History,
    JSONLinesLog,
    ProgressBar,
    ReduceOnPlateau,
    SaveBest,
    TensorBoard,
)
from tests.trainer.handlers.runs import run
from tests.trainer.models import assert_identical


def test_only_the_root_writes_and_all_decide_alike(tmp_path, monkeypatch):
    def script(folder):
        rule, shown, history = optimizer.Momentum(2.0), io.StringIO(), History()
        handlers = [
            CSVLog(folder / "a"),
            JSONLinesLog(folder / "b"),
            TensorBoard(folder / "c"),
            SaveBest(folder / "d.safetensors"),
            ProgressBar(file=shown),
            ReduceOnPlateau(rule, patience=1),
            EarlyStopping(patience=2),
            history,
        ]
        pool = run(handlers, 30, rule=rule)
        return pool, list(history.batches["learning_rate"]), shown.getvalue()

    pool, rates, shown = script(tmp_path / "root")
    assert len(list((tmp_path / "root").iterdir())) == 4 and "pass 1/30" in shown
    assert rates[-1] < 2 and len(rates) < 150
    # The handlers alone are told: the trainer would look for the other process.
    for module in ("logs", "tensorboard_log", "save_best", "progress_bar"):
        monkeypatch.setattr(f"oarlock.trainer.handlers.{module}.is_root", lambda: False)
    other_pool, other_rates, shown = script(tmp_path / "other")
    assert not (tmp_path / "other").exists() and shown == "" and other_rates == rates
    assert_identical(other_pool, pool)
