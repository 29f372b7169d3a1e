"""Write the table of what runs into paddle.md, from the registries: `make paddle-table`."""

from pathlib import Path

from oarlock.compat.paddle.trainer_config_helpers import HELPERS
from oarlock.compat.paddle.trainer_config_helpers.evaluators import PRINTERS
from oarlock.proto.paddle_types import LAYERS
from oarlock.topology import evaluator, layer
from oarlock.topology.kinds.base import KINDS
from oarlock.topology.kinds.mixed.terms import OPERATORS, PROJECTIONS
from oarlock.topology.metrics import METRIC_KINDS

PAGE = Path(__file__).with_name("paddle.md")
START = "<!-- Written by `make paddle-table`, to the end of the page. -->\n"

# The builders of each type, where they do not follow from its name.
BUILDERS = {
    "layer": {
        "agent": "memory",
        "average": "pooling",
        "concat2": "concat",
        "convex_comb": "linear_comb",
        "cos": "cos_sim",
        "cos_vm": "cos_sim",
        "cudnn_batch_norm": "batch_norm",
        "cudnn_conv": "img_conv",
        "cudnn_convt": "img_conv",
        "eos_id": "eos",
        "exconv": "img_conv",
        "exconvt": "img_conv",
        "featmap_expand": "repeat",
        "gated_recurrent": "grumemory",
        "gather_agent": "recurrent_group",
        "huber": "huber_classification_cost",
        "max": "pooling",
        "maxid": "max_id",
        "multi-class-cross-entropy": "classification_cost cross_entropy_cost",
        "multi_class_cross_entropy_with_selfnorm": "cross_entropy_with_selfnorm_cost",
        "norm": "img_cmrnorm",
        "pool": "img_pool",
        "rank-cost": "rank_cost",
        "recurrent_layer_group": "recurrent_group beam_search",
        "scatter_agent": "recurrent_group",
        "seqconcat": "seq_concat",
        "seqlastins": "last_seq first_seq",
        "seqreshape": "seq_reshape",
        "sequence_agent": "memory",
        "sequence_gather_agent": "recurrent_group",
        "sequence_scatter_agent": "recurrent_group",
    },
    "projection": {
        "convt": "conv_projection",
        "dot_mul": "dotmul_projection",
        "fc": "full_matrix_projection",
        "identity_offset": "identity_projection",
        "trans_fc": "trans_full_matrix_projection",
    },
    "operator": {"convt": "conv_operator", "dot_mul": "dotmul_operator"},
    "evaluator": {
        "last-column-auc": "auc",
        "last-column-sum": "column_sum",
    },
}
# A config's name for a builder, where it does not follow from ours.
CONFIG_NAMES = {"max_id": "maxid_layer", "seq_classification_error": "evaluator_base"}


def builders(family, type):
    module = evaluator if family == "evaluator" else layer
    if type in BUILDERS[family]:
        names = BUILDERS[family][type].split()
    else:
        guesses = (f"{type}_{family}", type, f"{type}_cost")
        names = [next((name for name in guesses if name in module.__all__), type)]
    if missing := set(names) - set(module.__all__):
        raise SystemExit(f"The {family} {type!r} has no builder {missing.pop()}. Edit BUILDERS.")
    ours = ", ".join(f"`{module.__name__.rpartition('.')[2]}.{name}`" for name in names)
    helpers = [helper(family, name) for name in names]
    return ours + " | " + ", ".join(f"`{name}`" for name in helpers)


def helper(family, builder):
    guesses = (CONFIG_NAMES.get(builder), f"{builder}_{family}", builder, builder[: -len("_cost")])
    if found := next((name for name in guesses if name in HELPERS), None):
        return found
    raise SystemExit(f"Configs have no helper for the builder {builder}. Write one.")


def table():
    registries = {
        "layer": KINDS.keys() & LAYERS,
        "projection": PROJECTIONS,
        "operator": OPERATORS,
        # That of `topology.weighted` is our own.
        "evaluator": METRIC_KINDS.keys() - {"weighted_mean", *PRINTERS},
    }
    lines = ["| Family | Type | Runs | Builder | In a Python config |", "|---|---|---|---|---|"]
    for family, running in registries.items():
        for type in sorted(running):
            lines.append(f"| {family} | `{type}` | yes | {builders(family, type)} |")
        absent = LAYERS - set(running) if family == "layer" else ()
        lines += [f"| {family} | `{type}` | no | | |" for type in sorted(absent)]
    for type in PRINTERS:
        name = type.replace("max_", "max").replace("seq_", "seq") + "_evaluator"
        lines.append(f"| evaluator | `{type}` | yes, [on the host](#printers) | | `{name}` |")
    return "\n".join(lines) + "\n"


def fresh_page():
    """The page's text, with the table as the registries now have it."""
    return PAGE.read_text(encoding="utf-8").partition(START)[0] + START + "\n" + table()


if __name__ == "__main__":
    PAGE.write_text(fresh_page(), encoding="utf-8")
