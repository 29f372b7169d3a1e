"""A Caffe solver, which drives SGDTrainer."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError, CheckpointError, FileAccessError
from oarlock.base.files import PathLike, as_path
from oarlock.base.ranks import is_root, world_size
from oarlock.compat.caffe.data.hdf5 import hdf5_library
from oarlock.compat.caffe.definitions import Definition
from oarlock.compat.caffe.iterations import Iterations
from oarlock.compat.caffe.models import fits, write_hdf5_model, write_model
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
from oarlock.compat.caffe.rules import RULES, Optimizer
from oarlock.compat.caffe.settings import (
    Settings,
    check_settings,
    refuse_changes,
    settings_of,
    test_nets,
    train_net,
)
from oarlock.compat.caffe.states import State, read_state, write_state
from oarlock.distributed.mesh import Devices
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
        prototxt: The solver's file, or a SolverParameter.
        event_handler: A function of one event, or a list of them, as for `SGDTrainer.train`.
        devices: Those to share each batch among, as for `SGDTrainer`. With several processes, the
            default is all.

    Attributes:
        net, test_nets: The train net, and the nets that test its weights.
        optimizer: The update equation.
        param: The settings. A change to the rate policy or to an interval counts from then on.
        event_handlers: The list of handlers.
        scalar_writer: Its `add_summary((name, value), iteration)` gets each output that is logged.
    """

    _type: ClassVar[str | None] = None

    def __init__(
        self,
        prototxt: PathLike | SolverParameter | Settings,
        *,
        event_handler: Handlers = None,
        devices: Devices | None = None,
    ) -> None:
        self._settings = settings = settings_of(prototxt)
        self.param = given = settings.message
        if self._type and given.HasField("type") and given.type != self._type:
            notify(f"{type(self).__name__} runs {self._type}, not the solver's type {given.type}.")
        given.type = self._type or given.type
        check_settings(settings)
        self.event_handlers = checked_handlers(event_handler)
        self.scalar_writer: Any = Scalars() if is_root() else None

        nets = [train_net(settings), *test_nets(settings)]
        seed = seed_or_new(given.random_seed if given.random_seed >= 0 else None)
        self._step_seed, *seeds = (
            np.random.SeedSequence(seed).generate_state(1 + len(nets)).tolist()
        )
        self.net, *self.test_nets = map(_built, nets, seeds)
        if not self.net._machine.translation.weights:
            raise nets[0].error("has no loss to train on. Add a loss layer, or a loss_weight.")
        for path in (each.strip() for entry in given.weights for each in entry.split(",")):
            self.load_weights(path)
        for net in self.test_nets:
            net.share_with(self.net)

        self._iter, self._policy = 0, Policy(given, settings.origin)
        self._learned = self.net._machine.translation.learned
        decays = {name: each.multipliers.decay_mult for name, each in self._learned.items()}
        self.optimizer = Optimizer(given, as_written(given.base_lr), decays)
        self.optimizer._foresee = self._policy.foresee
        self._first = settings_of(settings).message
        # Caffe clips the sum over an iteration's batches, and the step clips their mean.
        limit = max(given.clip_gradients / given.iter_size, 1e-30)
        devices = "all" if devices is None and world_size() > 1 else devices
        self._trainer = SGDTrainer(
            self.optimizer,
            accumulate=given.iter_size,
            clip_norm=limit if given.clip_gradients >= 0 else None,
            seed=self._step_seed,
            devices=devices,
        )
        # A session is of use only as long as its pool lives.
        self._latest: tuple[Session, object] | None = None
        self._running = False
        wants_gpu = given.solver_mode == SolverParameter.GPU
        if given.HasField("solver_mode") and (notice := device_notice(wants_gpu)):
            say(notice)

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

    def one_step(self) -> dict[str, Any]:
        """One iteration with no display. It returns `iter`, `lr`, `time` and a dict `loss`."""
        iteration, started = self._iter, time.perf_counter()
        run = self._run(1, None, shows=False)
        losses = run.losses() if run.latest else {}
        seconds = time.perf_counter() - started
        return {"iter": iteration, "lr": self.optimizer.lr, "time": seconds, "loss": losses}

    def solve(self, resume_file: PathLike | None = None, event_handler: Handlers = None) -> None:
        """Train up to `max_iter`, after restoring `resume_file`. Then snapshot and test."""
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
        samples = count * net.blobs[net._machine.fed[0]].num
        return TestResult(loss, figures(outputs), samples, None, self._iter * self._first.iter_size)

    def load_weights(self, weights: PathLike) -> None:
        """`copy_from` into the train net, and into the layers that only test nets have."""
        self.net.copy_from(weights)
        for net in self.test_nets:
            if net.params.keys() - self.net.params.keys():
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
        session, names = self._session(), list(self._learned)
        history = {
            name: [
                np.array(array, np.float32).reshape(old.shape)
                for old, array in zip(
                    olds, state.history[names.index(name) :: len(names)], strict=True
                )
            ]
            for name, olds in session.get_state().opt_states[0].items()
        }
        session.set_state(session.get_state().with_opt_state(0, history))
        self._iter = state.iter
        self._policy.restart(state.current_step)

    def _session(self) -> Session:
        """The trainer's for the net as it is now. The history outlasts a change of shape."""
        pool = self.net.parameters
        session = session_of(self._trainer, self.net._machine.translation.config, pool)
        if self._latest is not None and self._latest[0] is not session:
            history = self._latest[0].get_state().opt_states[0]
            session.set_state(session.get_state().with_opt_state(0, history))
        self._latest = session, pool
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
        refuse_changes(self._first, given)
        if given.snapshot:
            self._check_snapshots()
        session = self._session()
        session.rewind(self._iter * given.iter_size)
        handlers = [*self.event_handlers, *checked_handlers(event_handler)]
        run = Iterations(self, count, handlers, shows=shows, closes=closes)
        # A handler may write the next batch into an input.
        waits = handlers and not all(each.reads_files for each in machine.sources.values())
        self._running = True
        try:
            self._trainer.train(
                run.reader,
                machine.translation.config,
                machine.weights.pool(),
                event_handler=[run.before, *handlers, run.after],
                batch_size=None,
                progress=False,
                read_ahead=0 if waits else 32,
            )
        except BaseException:
            # Steps that were not finite have been undone.
            reached, self._iter = self._iter, session.clock.updates
            rate = self._policy.go_back(self._iter, run.stepped) if self._iter < reached else None
            if rate is not None:
                self.optimizer.learning_rate = rate
            raise
        finally:
            self._running = False
            for net in (self.net, *self.test_nets):
                net._machine.weights.renew_loans()
        return run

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
        if self.param.snapshot_format == SolverParameter.HDF5:
            hdf5_library(prefix)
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
