"""The activations: `Tanh` is a config's `TanhActivation`, and so on."""

from oarlock.compat.paddle.v2.renaming import ending_in

globals().update(_named := ending_in("Activation"), __all__=list(_named))
