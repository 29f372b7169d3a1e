"""Evaluators that took up scikit-learn's rules, and what changed in the costs beside them."""

from oarlock.proto import ModelConfig


def add_evaluator_rules(stored: ModelConfig, current: ModelConfig) -> None:
    """An evaluator that was stored with Paddle's rules always had the threshold 0.5 by default."""
    for old, new in zip(stored.evaluators, current.evaluators, strict=False):
        if new.sklearn_rules and not old.HasField("sklearn_rules"):
            old.sklearn_rules = True
            had_default = not old.HasField("classification_threshold")
            if had_default and new.HasField("classification_threshold"):
                old.classification_threshold = new.classification_threshold


def follow_logits(stored: ModelConfig, current: ModelConfig) -> None:
    """Whether a cost reads logits follows from the layers before it, which are compared anyway."""
    confs = {conf.name: conf for conf in current.layers}
    for old in stored.layers:
        if (new := confs.get(old.name)) and new.from_logits != old.from_logits:
            old.ClearField("from_logits")
            if new.from_logits:
                old.from_logits = True


def follow_caffe_costs(stored: ModelConfig, current: ModelConfig) -> None:
    """The costs that Caffe's nets and the builders share now say whose rules they follow."""
    confs = {conf.name: conf for conf in current.layers}
    for old in stored.layers:
        if new := confs.get(old.name):
            if old.type == "sigmoid_cost" and new.options and not old.options:
                old.options = new.options
            if old.type == "softmax_cost" and new.unclipped_activation:
                old.unclipped_activation = True
