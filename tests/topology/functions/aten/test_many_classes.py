"""A language model's cross-entropy, whose exponentials are summed in blocks of classes."""

import jax
import numpy as np
import pytest
from scipy import special

from oarlock.topology.functions.aten.losses import cross_entropy_loss


@pytest.mark.parametrize("classes", [2**14, 20011])
def test_the_cost_and_its_gradient_are_those_of_all_classes_at_once(classes):
    random = np.random.default_rng(0)
    scores = random.normal(100, 5, (64, classes)).astype(np.float32)
    scores[0, :-3], scores[1, 5:] = -np.inf, -np.inf
    target = np.int32([classes - 1, 0, *random.integers(classes, size=62)])

    def costs(scores):
        return cross_entropy_loss(scores, target, reduction=0)

    assert "scan" in str(jax.make_jaxpr(costs)(scores))
    logs = special.log_softmax(scores.astype(float), -1)
    np.testing.assert_allclose(jax.jit(costs)(scores), -logs[range(64), target], atol=2e-5)
    expected = np.exp(logs) - (np.arange(classes) == target[:, None])
    found = jax.jit(jax.grad(lambda each: costs(each).sum()))(scores)
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-5)
