"""A Caffe solver, which drives SGDTrainer."""

import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, CheckpointError, FileAccessError
from oarlock.base.files import PathLike, as_path
from oarlock.base.ranks import is_root, world_size
from oarlock.compat.caffe.data.hdf5 import hdf5_library
from oarlock.compat.caffe.definitions import Definition
from oarlock.compat.caffe.iterations import Iterations, log_clipping
from oarlock.compat.caffe.models import check_writable, fits, write_hdf5_model, write_model
from oarlock.compat.caffe.net import Net
from oarlock.compat.caffe.policies import Policy, as_written
from oarlock.compat.caffe.process import device_notice, notify, say, seed_or_new
from oarlock.compat.caffe.reports import (
    Outputs,
    Scalars,
    figures,
    mean_of,
    output_lines,
    scored_batches,
)
from oarlock.compat.caffe.rules import RULES, KeepingChanges, Optimizer
from oarlock.compat.caffe.settings import (
    Settings,
    check_settings,
    refuse_changes,
    settings_of,
    test_nets,
    train_net,
)
from oarlock.compat.caffe.states import State, read_state, write_state
from oarlock.compat.caffe.stepwise import StepwiseIterations, Updates
from oarlock.distributed.mesh import Devices
from oarlock.proto import ModelConfig
from oarlock.proto.caffe_pb2 import SolverParameter
from oarlock.trainer import SGDTrainer, TestResult
from oarlock.trainer.events import Handler
from oarlock.trainer.session import Session
from oarlock.trainer.sgd import checked_handlers, session_of

Handlers = Handler | Sequence[Handler] | None

_LAST_ITERATION = 2**31 - 1


class Solver:
    """Trains a net as a solver's file says, by the rule that its `type` names.

    Args:
        prototxt: The solver's file, or a SolverParameter. It may be given as `proto_txt`.
        event_handler: A function of one event, or a list of them, as for `SGDTrainer.train`.
        devices: Those to share each batch among, as for `SGDTrainer`. With several processes, the
            default is all.

    Attributes:
        net, test_nets: The train net, and the nets that test its weights.
        optimizer: The update equation.
        train, tests: Each net's `function()`.
        param: The settings. A change to the rate policy or to an interval counts from then on.
        event_handlers: The list of handlers.
        scalar_writer: Its `add_summary((name, value), iteration)` gets each output that is logged.
    """

    _type: ClassVar[str | None] = None

    def __init__(
        self,
        prototxt: PathLike | SolverParameter | Settings | None = None,
        *,
        proto_txt: PathLike | SolverParameter | None = None,
        event_handler: Handlers = None,
        devices: Devices | None = None,
    ) -> None:
        source = proto_txt if prototxt is None else prototxt
        if source is None or not (prototxt is None or proto_txt is None):
            raise ArgumentError("A solver needs one file, as in Solver('solver.prototxt').")
        self._settings = settings = settings_of(source)
        self.param = given = settings.message
        if self._type and given.HasField("type") and given.type != self._type:
            notify(f"{type(self).__name__} runs {self._type}, not the solver's type {given.type}.")
        given.type = self._type or given.type
        self.event_handlers = checked_handlers(event_handler)
        self.scalar_writer: Any = Scalars() if is_root() else None
        self._devices = "all" if devices is None and world_size() > 1 else devices
        self._seed = seed_or_new(given.random_seed if given.random_seed >= 0 else None)
        (self._step_seed,) = self._seeds(1)
        self._iter, self._policy = 0, Policy(given, settings.origin)
        self._callbacks: list[tuple[Callable[[], object], Callable[[], object]]] = []
        self._running = False
        # The iteration at which `update` was last called, and how often since it began.
        self._extra_updates = 0, 0
        self.test_nets: list[Net] = []

        self.ParseOptimizerArguments()
        self.InitTrainNet()
        self.InitTestNets()
        self.BuildNets()
        self.BuildOptimizer()
        wants_gpu = given.solver_mode == SolverParameter.GPU
        if given.HasField("solver_mode") and (notice := device_notice(wants_gpu)):
            say(notice)

    def ParseOptimizerArguments(self) -> None:
        """Check `param`, and note its rule's settings for `BuildOptimizer`."""
        check_settings(self._settings)
        self._parsed = settings_of(self._settings).message

    ParseUpdateParam = ParseOptimizerArguments

    def InitTrainNet(self) -> None:
        """Make `net` anew from `param`, with the weights that it names."""
        self._refuse_inside_a_call("replace a net")
        self.net = _built(train_net(self._settings), self._seeds(2)[1])
        for path in self._weight_files():
            self.net.copy_from(path)

    def InitTestNets(self) -> None:
        """Make `test_nets` anew from `param`. They share the weights of `net`."""
        self._refuse_inside_a_call("replace a net")
        nets = test_nets(self._settings)
        self.test_nets = list(map(_built, nets, self._seeds(2 + len(nets))[2:]))
        for net in self.test_nets:
            for path in self._weight_files() if self._has_own_weights(net) else ():
                net.copy_from(path)
            net.share_with(self.net)

    def BuildNets(self) -> None:
        """Set `train` and `tests` to the nets' functions."""
        self.train = self.net.function()
        self.tests = [net.function() for net in self.test_nets]

    def BuildOptimizer(self) -> None:
        """Make `optimizer` anew for `net`, with the parsed settings and an empty history."""
        self._refuse_inside_a_call("replace the optimizer")
        self._first = given = self._parsed
        self._trained, self._learned = self.net, self.net._machine.translation.learned
        decays = {name: each.multipliers.decay_mult for name, each in self._learned.items()}
        self.optimizer = Optimizer(given, as_written(given.base_lr), decays)
        self.optimizer._foresee = self._policy.foresee
        self._policy.forget_rate()
        # Caffe clips the sum over an iteration's batches, and the step clips their mean.
        limit = max(given.clip_gradients / given.iter_size, 1e-30)
        self._trainer = SGDTrainer(
            KeepingChanges(self.optimizer),
            accumulate=given.iter_size,
            clip_norm=limit if given.clip_gradients >= 0 else None,
            seed=self._step_seed,
            devices=self._devices,
        )
        # The latest session, if any. It is of use only as long as its pool lives.
        self._latest: list[tuple[Session, object]] = []
        self._updates: Updates | None = None

    @property
    def iter(self) -> int:
        """The number of the next iteration."""
        return self._iter

    @iter.setter
    def iter(self, value: int) -> None:
        self._refuse_inside_a_call("assign iter")
        self._iter = whole_number("iter", value, 0, _LAST_ITERATION)

    @property
    def base_lr(self) -> float:
        """The present rate. One that is assigned lasts until the policy next sets one."""
        return self.optimizer.lr

    @base_lr.setter
    def base_lr(self, rate: float) -> None:
        self.optimizer.lr = rate
        if self._policy.sets_every_rate(self._iter):
            notify(
                f"The lr_policy {self.param.lr_policy!r} sets the rate anew on each iteration. For "
                "a change that lasts, change solver.param."
            )

    @property
    def lr(self) -> float:
        """The rate of the next iteration."""
        return self.GetLearningRate()

    def GetLearningRate(self) -> float:
        """Apply the policy for the next iteration, and return the rate."""
        self._policy.check()
        if status := self._set_rate():
            say(status)
        return self.optimizer.lr

    def step(self, iters: int, event_handler: Handlers = None) -> None:
        """Do so many iterations, whatever `max_iter` is. `event_handler` joins for this call."""
        if count := whole_number("iters", iters, 0, _LAST_ITERATION - self._iter):
            self._run(count, event_handler)

    def apply_update(self) -> None:
        """End an iteration by hand: set the rate, update by the parameters' `diff`, and count.

        The `diff` is the sum over `iter_size` batches. Afterwards it holds what was subtracted.
        """
        self._refuse_inside_a_call("update the weights")
        rate, display = self.GetLearningRate(), self.param.display
        if display and self._iter % display == 0:
            say(f"Iteration {self._iter}, lr = {rate:g}")
        self._update(self._iter)
        self._iter += 1

    def update(self) -> None:
        """Dragon's update by the parameters' `diff`, which it clears. `iter` and the rate stay."""
        self._refuse_inside_a_call("update the weights")
        iteration, count = self._extra_updates
        count = count if iteration == self._iter else 0
        self._update(self._iter + count)
        self._extra_updates = self._iter, count + 1
        self.net.clear_param_diffs()

    def add_callback(
        self, on_start: Callable[[], object], on_gradients_ready: Callable[[], object]
    ) -> None:
        """Have two functions called in each iteration: before its passes, and before its update.

        They may read and edit any blob.
        """
        for each in (on_start, on_gradients_ready):
            if not callable(each):
                raise ArgumentError(f"add_callback needs two functions, got {describe(each)}.")
        self._callbacks.append((on_start, on_gradients_ready))

    def share_weights(self, net: Net) -> None:
        """Have `net` use the very weights of the train net, for the layers of the same names."""
        if not isinstance(net, Net):
            raise ArgumentError(f"share_weights needs a Net, got {describe(net)}.")
        net.share_with(self.net)

    def one_step(self) -> dict[str, Any]:
        """One iteration with no display. It returns `iter`, `lr`, `time` and a dict `loss`."""
        iteration, started = self._iter, time.perf_counter()
        run = self._run(1, None, shows=False)
        losses = run.losses() if run.latest else {}
        seconds = time.perf_counter() - started
        return {"iter": iteration, "lr": self.optimizer.lr, "time": seconds, "loss": losses}

    def solve(self, resume_file: PathLike | None = None, event_handler: Handlers = None) -> None:
        """Train up to `max_iter`, after restoring `resume_file`. Then snapshot and test."""
        machine = self.net._machine
        if not (machine.translation.weights or self._callbacks or machine.edited_seed()):
            raise machine.net.error("has no loss to train on. Add a loss layer, or a loss_weight.")
        if resume_file is not None:
            self.restore(resume_file)
        if self.param.snapshot_after_train:
            self._check_snapshots()
        if (left := self.param.max_iter - self._iter) <= 0:
            self._close([], lambda result: None)
        elif not self._run(left, event_handler, closes=True).closed:
            self._last_snapshot()
            say("Optimization stopped early.")
            return
        say("Optimization Done.")

    def Test(self, test_idx: int = 0) -> TestResult:
        """Run a test net `test_iter` times, log the means of its outputs, and return them."""
        if not self.test_nets:
            raise self._settings.error("has no test net. Give it a test_iter and a test_interval.")
        at = whole_number("test_idx", test_idx, 0, len(self.test_nets) - 1)
        net, count = self.test_nets[at], self.param.test_iter[at]
        say(f"Iteration {self._iter}, Testing net (#{at})")
        net.share_with(self.net)
        loss, outputs = mean_of(scored_batches(net, count))
        if self.param.test_compute_loss:
            say(f"Test loss: {loss:g}")
        self._report("Test", net, outputs, _test_prefix(at, "test/"))
        samples = count * next(iter(net.blobs.values())).num
        return TestResult(loss, figures(outputs), samples, None, self._iter * self._first.iter_size)

    def load_weights(self, weights: PathLike) -> None:
        """`copy_from` into the train net, and into the layers that only test nets have."""
        self.net.copy_from(weights)
        for net in self.test_nets:
            if self._has_own_weights(net):
                net.share_with(self.net)
                net.copy_from(weights)

    def snapshot(self) -> None:
        """Write `<prefix>_iter_<iter>.caffemodel` and then its `.solverstate`, each atomically."""
        hdf5 = self.param.snapshot_format == SolverParameter.HDF5
        stem, suffix = f"{self._settings.snapshot_prefix()}_iter_{self._iter}", ".h5" * hdf5
        model, state = f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"
        net, history, form = self.net, self._history(), "HDF5" if hdf5 else "binary proto"
        if not is_root():
            return
        say(f"Snapshotting to {form} file {model}")
        content = net._stages, net._machine.weights, self.param.snapshot_diff
        if hdf5:
            write_hdf5_model(Path(model), *content)
        else:
            write_model(Path(model), net.name, *content)
        say(f"Snapshotting solver state to {form} file {state}")
        write_state(State(self._iter, self._policy.current_step, model, history), Path(state))

    def restore(self, state_file: PathLike) -> None:
        """Go on from a `.solverstate` and the weights that it names. An error changes nothing."""
        self._refuse_inside_a_call("restore a snapshot")
        path = as_path(state_file, "state_file")
        state = read_state(path)
        shapes = [each.shape for each in self._learned.values()] * RULES[self.optimizer.type][1]
        found = [each.shape for each in state.history]
        if len(found) != len(shapes) or not all(map(fits, found, shapes)):
            raise CheckpointError(
                f"{path} has {len(found)} arrays of history, which do not fit the {len(shapes)} "
                f"that {self.optimizer.type} keeps for this net. For another net or another type "
                "of solver, load the .caffemodel as weights instead."
            )
        if state.learned_net:
            # A folder of snapshots may have been moved, or be read from another directory.
            beside = path.with_name(Path(state.learned_net).name)
            self.net.copy_from(beside if beside.is_file() else state.learned_net)
        self.net.clear_param_diffs()
        session, names, history = self._session(), list(self._learned), {}
        for name, olds in session.get_state().opt_states[0].items():
            stored = state.history[names.index(name) :: len(names)]
            arrays = [np.array(each, np.float32).reshape(olds[0].shape) for each in stored]
            history[name] = [*arrays, *olds[len(arrays) :]]
        session.set_state(session.get_state().with_opt_state(0, history))
        self._iter = state.iter
        self._policy.restart(state.current_step)

    def _seeds(self, count: int) -> list[int]:
        """That of the step, and then one for each net."""
        seeds: list[int] = np.random.SeedSequence(self._seed).generate_state(count).tolist()
        return seeds

    def _weight_files(self) -> list[str]:
        return [each.strip() for entry in self.param.weights for each in entry.split(",")]

    def _has_own_weights(self, net: Net) -> bool:
        return bool(net.params.keys() - self.net.params.keys())

    def _scalars(self) -> list[str]:
        """The train net's outputs that are one number."""
        return [name for name in self.net.outputs if self.net.blobs[name].count == 1]

    def _is_stepwise(self) -> bool:
        """Whether the gradients must come through the blobs, and not from the step itself."""
        machine = self.net._machine
        if not machine.is_one_function or self._callbacks:
            return True
        machine.follow_shapes()
        return not machine.translation.weights or machine.edited_seed() is not None

    def _by_diffs(self) -> Updates:
        if self._devices is not None:
            raise ArgumentError(
                "Python layers, callbacks and gradients in a blob's diff work on one device. "
                "Leave out devices= and -gpu, and start one process."
            )
        if self._updates is None or self._updates.scalars != self._scalars():
            self._updates = Updates(self.net._machine, self._scalars(), self._first.iter_size)
        return self._updates

    def _update(self, number: int) -> None:
        updates = self._by_diffs()
        batches = updates.batches(number)
        if (limit := self._first.clip_gradients) >= 0:
            diffs = self.net._machine.weights.diffs.values()
            log_clipping(math.hypot(*(np.linalg.norm(each.get()) for each in diffs)), limit)
        self._train(self._prepared(updates.config, number), updates.config, lambda: iter(batches))

    def _show_changes(self) -> None:
        """Have each parameter's diff be what the latest update subtracted from it."""
        weights, latest = self.net._machine.weights, self._latest

        def change(name: str) -> Any:
            state = latest[0][0].get_state().opt_states[0]
            return np.array(state[name][-1]) if name in state else 0

        for name, diff in weights.diffs.items():
            diff.set(partial(change, name))
        weights.diffs_are_updates = True

    def _session(self, config: ModelConfig | None = None) -> Session:
        """The trainer's for a topology, by default the latest. The history goes with it."""
        if self._trained is not self.net:
            raise ArgumentError("The solver has a new net. Call BuildOptimizer() first.")
        if config is None and self._latest:
            return self._latest[0][0]
        machine, pool = self.net._machine, self.net.parameters
        if config is None:
            config = self._by_diffs().config if machine.hosts else machine.translation.config
        session = session_of(self._trainer, config, pool)
        if self._latest and self._latest[0][0] is not session:
            history = self._latest[0][0].get_state().opt_states[0]
            session.set_state(session.get_state().with_opt_state(0, history))
        self._latest[:] = [(session, pool)]
        return session

    def _history(self) -> list[Any]:
        """Caffe also keeps one for each blob that does not learn."""
        kept = self._session().get_state().opt_states[0]
        return [
            np.array(kept[name][at]).reshape(each.shape)
            if name in kept
            else np.zeros(each.shape, np.float32)
            for at in range(RULES[self.optimizer.type][1])
            for name, each in self._learned.items()
        ]

    def _run(
        self, count: int, event_handler: Handlers, *, shows: bool = True, closes: bool = False
    ) -> Iterations:
        given, machine = self.param, self.net._machine
        self._refuse_inside_a_call("step the solver")
        self._policy.check()
        if given.snapshot:
            self._check_snapshots()
        handlers = [*self.event_handlers, *checked_handlers(event_handler)]
        kind: type[Iterations]
        if self._is_stepwise():
            kind, config, waits = StepwiseIterations, self._by_diffs().config, True
        else:
            kind, config = Iterations, machine.translation.config
            # A handler may write the next batch into an input.
            waits = bool(handlers) and not all(
                each.reads_files for each in machine.sources.values()
            )
        session = self._prepared(config, self._iter)
        run = kind(self, count, handlers, shows=shows, closes=closes)
        try:
            self._train(session, config, run.reader, [run.before, *handlers, run.after], waits)
        except BaseException:
            # Steps that were not finite have been undone.
            reached, self._iter = self._iter, session.clock.updates
            rate = self._policy.go_back(self._iter, run.stepped) if self._iter < reached else None
            if rate is not None:
                self.optimizer.learning_rate = rate
            raise
        return run

    def _prepared(self, config: ModelConfig, updates: int) -> Session:
        """The session, as after so many updates."""
        refuse_changes(self._first, self.param)
        session = self._session(config)
        session.rewind(updates * self._first.iter_size)
        return session

    def _train(
        self,
        session: Session,
        config: ModelConfig,
        reader: Callable[[], Any],
        handlers: Sequence[Handler] = (),
        waits: bool = True,
    ) -> None:
        self._running, before = True, session.clock.updates
        try:
            self._trainer.train(
                reader,
                config,
                self.net._machine.weights.pool(),
                event_handler=list(handlers),
                batch_size=None,
                progress=False,
                read_ahead=0 if waits else 32,
            )
        finally:
            self._running = False
            for net in (self.net, *self.test_nets):
                net._machine.weights.renew_loans()
            if session.clock.updates > before:
                self._show_changes()

    def _refuse_inside_a_call(self, action: str) -> None:
        if self._running:
            raise ArgumentError(
                f"A handler cannot {action}. Raise StopTraining, and do that after the call."
            )

    def _set_rate(self) -> str | None:
        """Returns the line to log, if the policy takes a step."""
        rate, status = self._policy.advance(self._iter)
        if rate is not None:
            self.optimizer.learning_rate = rate
        return status

    def _test_all(self, announce: Callable[[TestResult], None]) -> None:
        """Handlers get one result, that of the first net, with the others' outputs as metrics."""
        results = [self.Test(at) for at in range(len(self.test_nets))]
        for at, other in enumerate(results[1:], 1):
            results[0].metrics |= {
                f"{_test_prefix(at, '')}{n}": v for n, v in other.metrics.items()
            }
        if results:
            announce(results[0])

    def _report(self, title: str, net: Net, outputs: Outputs, prefix: str) -> None:
        for number, line in enumerate(output_lines(net, outputs)):
            say(f"    {title} net output #{number}: {line}")
        if self.scalar_writer is not None and is_root():
            for name, value in figures(outputs).items():
                self.scalar_writer.add_summary((prefix + name, value), self._iter)

    def _close(self, losses: list[float], announce: Callable[[TestResult], None]) -> None:
        given = self.param
        self._last_snapshot()
        if given.display and self._iter % given.display == 0:
            window = [*losses, mean_of(scored_batches(self.net, 1))[0]][-given.average_loss :]
            say(f"Iteration {self._iter}, loss = {sum(window) / len(window):g}")
        if given.test_interval and self._iter % given.test_interval == 0:
            self._test_all(announce)

    def _last_snapshot(self) -> None:
        given = self.param
        if given.snapshot_after_train and not (given.snapshot and self._iter % given.snapshot == 0):
            self.snapshot()

    def _check_snapshots(self) -> None:
        """Fail before the training that a snapshot is meant to save."""
        prefix = Path(self._settings.snapshot_prefix()).absolute()
        if hdf5 := self.param.snapshot_format == SolverParameter.HDF5:
            hdf5_library(prefix)
        check_writable(prefix, self.net._stages, hdf5=hdf5, with_diffs=self.param.snapshot_diff)
        folder = next(each for each in prefix.parents if each.exists())
        if is_root() and not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise FileAccessError(
                f"Cannot write snapshots to {prefix.parent}, since {folder} is no folder that may "
                "be written to. Change snapshot_prefix."
            )


def _built(net: Definition, seed: int) -> Net:
    return Net(net, net.message.state.phase, level=net.message.state.level, seed=seed)


def _test_prefix(at: int, first: str) -> str:
    return f"test{at}/" if at else first
