"""A solver's rule in a plain SGDTrainer."""

import numpy as np

from oarlock.compat import caffe
from oarlock.trainer import SGDTrainer


def test_the_solvers_optimizer_decays_each_blob_by_its_decay_mult(tmp_path):
    (tmp_path / "solver.prototxt").write_text("""
        base_lr: 0.5 lr_policy: "fixed" weight_decay: 0.1
        net_param {
          layer { name: "in" type: "Input" top: "x" top: "y"
                  input_param { shape { dim: 1 dim: 1 } } }
          layer { name: "ip" type: "InnerProduct" bottom: "x" top: "ip"
                  param { decay_mult: 2 } param { decay_mult: 0 }
                  inner_product_param { num_output: 1 } }
          layer { name: "loss" type: "EuclideanLoss" bottom: "ip" bottom: "y" top: "loss" } }""")
    solver = caffe.get_solver(tmp_path / "solver.prototxt")
    net = solver.net
    for blob in net.params["ip"]:
        blob.data[...] = 1

    # The net fits this sample, so decay alone moves its weights.
    SGDTrainer(solver.optimizer).train([{"x": [1.0], "y": [2.0]}], net.topology, net.parameters)

    np.testing.assert_allclose([blob.data.item() for blob in net.params["ip"]], [0.9, 1], rtol=1e-6)
