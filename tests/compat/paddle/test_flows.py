"""The programs with which Paddle tested this API, against a network in float64 NumPy."""

import struct

import numpy as np
import pytest

from oarlock import FileFormatError, parameters, proto
from oarlock.compat.paddle import parse_config, swig_paddle
from tests.compat.paddle.common import DIGITS_CONFIG, buffers, outputs

LAYERS = ("_hidden1", "_hidden2", "___fc_layer_0__")
SIZE = 20


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "testTrainConfig.py").write_text(DIGITS_CONFIG)
    return "./testTrainConfig.py"


def batch(seed):
    random = np.random.default_rng(seed)
    labels = random.integers(9, size=SIZE)
    pixels = (random.random((SIZE, 784)) + 0.1 * labels[:, None]).astype(np.float32)
    args = swig_paddle.Arguments.createArguments(2)
    args.setSlotValue(0, swig_paddle.Matrix.createDense(pixels.ravel().tolist(), SIZE, 784))
    args.setSlotIds(1, swig_paddle.IVector.create(labels.tolist()))
    return args, (pixels.astype(float), labels)


def costs_and_gradients(w, pixels, labels):
    values = [pixels]
    for name in LAYERS:
        values.append(np.tanh(scores := values[-1] @ w[f"{name}.w0"] + w[f"{name}.wbias"]))
    shares = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    error, gradients = shares - np.eye(10)[labels], {}
    for name, x in zip(LAYERS[::-1], values[-2::-1], strict=True):
        gradients |= {f"{name}.w0": x.T @ error, f"{name}.wbias": error.sum(0, keepdims=True)}
        error = error @ w[f"{name}.w0"].T * (1 - x**2)
    return -np.log(shares[np.arange(len(labels)), labels])[:, None], gradients


class Adam:
    def __init__(self, weights):
        self.w, self.t = weights, 0
        self.m, self.v = (dict.fromkeys(weights, 0) for _ in range(2))

    def step(self, data):
        costs, gradients = costs_and_gradients(self.w, *data)
        self.t += 1
        for name, g in gradients.items():
            m = self.m[name] = 0.9 * self.m[name] + 0.1 * g
            v = self.v[name] = 0.999 * self.v[name] + 0.001 * g**2
            rate = 1e-3 * (1 - 0.999**self.t) ** 0.5 / (1 - 0.9**self.t)
            self.w[name] = self.w[name] - rate * m / (np.sqrt(v) + 1e-8)
        return costs


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-5)


def test_an_optimizer_for_each_parameter_updates_from_the_callback(path):
    config = parse_config(path, "")
    settings = swig_paddle.OptimizationConfig.createFromProto(config.opt_config)
    types = swig_paddle.ParameterOptimizer.create(settings).getParameterTypes()
    machine = swig_paddle.GradientMachine.createFromConfigProto(
        config.model_config, swig_paddle.CREATE_MODE_NORMAL, types
    )
    random, optimizers = np.random.default_rng(0), []
    for param in machine.getParameters():
        view = param.getBuf(swig_paddle.PARAMETER_VALUE).toNumpyArrayInplace()
        view[:] = random.uniform(-0.05, 0.05, len(view))
        optimizers.append(swig_paddle.ParameterOptimizer.create(settings))
        optimizers[-1].init(param.getConfig().toProto().dims[1], param.getConfig())
        optimizers[-1].startPass()
    reference = Adam(buffers(machine))

    def update(param):
        optimizers[param.getID()].update(list(param.getBufs()), param.getConfig())
        assert optimizers[param.getID()].needSpecialTraversal(param.getConfig()) is None

    for seed in range(4):
        (args, data), out = batch(seed), outputs()
        for each in optimizers:
            each.startBatch(SIZE)
        machine.forwardBackward(args, out, swig_paddle.PASS_TRAIN, update)
        for each in optimizers:
            each.finishBatch()
        assert isinstance(out.getSlotValue(0), swig_paddle.Matrix)
        close(out.getSlotValue(0).copyToNumpyMat(), reference.step(data))
    assert not any(each.any() for each in buffers(machine, swig_paddle.PARAMETER_GRADIENT).values())


def test_a_new_machine_is_all_zeros_and_backward_adds_summed_gradients(path):
    config = swig_paddle.TrainerConfig.createFromTrainerConfigFile(path).getModelConfig()
    machine, out, (args, data) = (
        swig_paddle.GradientMachine.createByModelConfig(config),
        outputs(),
        batch(0),
    )
    machine.forwardBackward(args, out, swig_paddle.PASS_TRAIN)
    close(out.sum(), SIZE * np.log(10))
    _, first = costs_and_gradients(buffers(machine), *data)
    machine.randParameters()
    assert buffers(machine)["_hidden1.w0"].std() == pytest.approx(1 / 28, rel=0.02)
    machine.forwardBackward(args, out, swig_paddle.PASS_TRAIN)
    _, second = costs_and_gradients(buffers(machine), *data)
    for name, found in buffers(machine, swig_paddle.PARAMETER_GRADIENT).items():
        close(found, first[name] + second[name])


def test_forward_then_backward_then_loading_what_was_saved(path):
    config = swig_paddle.TrainerConfig.createFromTrainerConfigFile(path)
    settings, optimizers, seen = config.getOptimizationConfig(), {}, []
    types = swig_paddle.ParameterOptimizer.create(settings).getParameterTypes()
    machine = swig_paddle.GradientMachine.createByModelConfig(config.getModelConfig(), 0, types)
    for param in machine.getParameters():
        value = param.getBuf(swig_paddle.PARAMETER_VALUE)
        value.copyFromNumpyArray(np.full(len(value), 0.1, "float32"))
        assert param.save(param.getName())
        assert isinstance(param.getConfig().toProto(), proto.ParameterConfig)
        optimizers[param.getID()] = swig_paddle.ParameterOptimizer.create(settings)
        optimizers[param.getID()].startBatch(SIZE)
    with open("_hidden1.wbias", "rb") as file:
        assert file.read() == struct.pack("<iIQ100f", 0, 4, 100, *[0.1] * 100)
    (args, data), out, before = batch(1), outputs(), buffers(machine)
    assert args.getSlotValue(0).getHeight() == SIZE
    machine.forward(args, out, swig_paddle.PASS_TRAIN)
    assert out.getSlotNum() == 1

    def update(param):
        seen.append(param.getID())
        close(param.getBuf(swig_paddle.PARAMETER_VALUE).copyToNumpyArray(), 0.1)
        optimizers[param.getID()].update(list(param.getBufs()), param.getConfig())

    machine.backward(update)
    assert seen == [5, 4, 3, 2, 1, 0]
    labels = np.bincount(data[1], minlength=10)
    clear = labels != SIZE / 10
    close(
        buffers(machine)[f"{LAYERS[2]}.wbias"][0, clear],
        0.1 + 0.001 * np.sign(labels - SIZE / 10)[clear],
    )
    for param in machine.getParameters():
        assert param.load(param.getName())
    assert all((buffers(machine)[name] == before[name]).all() for name in before)
    with pytest.raises(FileFormatError, match="_hidden1.wbias"):
        machine.getParameter(0).load("_hidden1.wbias")


def test_the_trainer_with_its_passes_and_test_periods(path):
    config = parse_config(path, "")
    machine = swig_paddle.GradientMachine.createFromConfigProto(config.model_config)
    trainer = swig_paddle.Trainer.create(config, machine)
    reference = Adam(buffers(machine))
    assert reference.w["_hidden2.w0"].std() == pytest.approx(0.1, rel=0.05)
    trainer.startTrain()
    for pass_id in range(2):
        trainer.startTrainPass()
        for args, data in map(batch, range(2)):
            trainer.trainOneDataBatch(SIZE, args)
            close(trainer.getForwardOutput()[0]["value"], reference.step(data))
        trainer.finishTrainPass()
        saved = parameters.load(f"output/model/pass-0000{pass_id}")
        assert all((saved[name] == value).all() for name, value in buffers(machine).items())
        trainer.startTestPeriod()
        args, data = batch(9)
        trainer.testOneDataBatch(SIZE, args)
        (output,) = trainer.getForwardOutput()
        close(output["value"], costs_and_gradients(reference.w, *data)[0])
        assert output["id"] is output["prob"] is None
        total = output["value"].sum()
        assert type(total) is np.float32
        assert float(0 + sum(output["value"]) / SIZE) == pytest.approx(total / SIZE, rel=1e-5)
        trainer.finishTestPeriod()
    trainer.finishTrain()
    close(
        buffers(machine, swig_paddle.PARAMETER_MOMENTUM)["_hidden2.w0"], reference.m["_hidden2.w0"]
    )

    config.start_pass = 2
    resumed = swig_paddle.GradientMachine.createFromConfigProto(config.model_config)
    swig_paddle.Trainer.create(config, resumed)
    assert all((saved[name] == value).all() for name, value in buffers(resumed).items())
