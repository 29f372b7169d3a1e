import pytest

from oarlock import ArgumentError
from oarlock.trainer import (
    BeginPass,
    Checkpoints,
    EndIteration,
    EndPass,
    StopTraining,
    TestResult,
)
from oarlock.trainer.handlers import History, on
from tests.trainer.handlers.runs import raise_at, run


class Steps:
    def __init__(self):
        self.steps = []

    def __call__(self, event):
        self.steps.append(event.step)

    def note(self, event):
        self(event)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_as_a_decorator_a_filter_and_on_methods():
    seen = []

    @on(EndIteration, every=4)
    def note(event):
        """Its text."""
        seen.append(event.step)

    class Own(Steps):
        @on(EndPass, every=2)
        def note(self, event):
            self.steps.append(event.step)

    both, tuples, first, second = Steps(), Steps(), Own(), Own()
    filters = [on(EndPass | TestResult, both, every=2), on((BeginPass, EndPass))(tuples)]
    run([note, *filters, first.note, second.note])
    assert seen == [4, 8, 12] and (note.__name__, note.__doc__) == ("note", "Its text.")
    assert both.steps == [10, 10] and tuples.steps == [0, 5, 5, 10, 10, 15]
    assert first.steps == second.steps == [10]


@pytest.mark.parametrize("stop", [3, 5, 7, 12])
def test_wrapped_states_and_counts_survive_a_resume(stop, tmp_path):
    def script(*extra):
        batches, passes, methods, nested, begun = Steps(), Steps(), Steps(), Steps(), []
        handlers = [
            on(EndIteration, batches, every=2),
            on(BeginPass, passes, every=2),
            on(EndPass, methods.note),
            on(EndPass, on(EndPass, nested, every=2), every=2),
            on(BeginPass, lambda event: begun.append(event.pass_id), every=2),
        ]
        run([*handlers, *extra], 4, checkpoint=Checkpoints(tmp_path, every=2))
        assert set(begun) <= {1, 3}
        return batches.steps, passes.steps, methods.steps, nested.steps

    script(raise_at(StopTraining, EndIteration, stop))
    assert script() == (list(range(2, 21, 2)), [5, 15], [5, 10, 15, 20], [20])


def test_filters_can_come_and_go_between_runs(tmp_path):
    run([on(EndIteration, id, every=2), on(TestResult, History())], 1, checkpoint=tmp_path)
    run([on(EndPass, Steps()), history := History()], 2, checkpoint=tmp_path)
    assert list(history.tests["step"]) == [5, 10] and list(history.passes["step"]) == [10]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: on(print), "needs an event class"),
        (lambda: on(()), "needs an event class"),
        (lambda: on(EndPass, TestResult), "Join several event classes"),
        (lambda: on(EndPass, 5), "needs a plain function"),
        (lambda: on(EndPass, every=0), "every must be"),
        (lambda: run(on(EndPass)), "was given no handler"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()
