"""The evaluators: `auc` is a config's `auc_evaluator`, and so on."""

from oarlock.compat.paddle.v2.renaming import ending_in

globals().update(_named := ending_in("_evaluator"), __all__=list(_named))
