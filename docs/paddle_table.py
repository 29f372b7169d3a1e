"""Write the table of what runs into paddle.md, from the registries: `make paddle-table`."""

from pathlib import Path

from oarlock.topology import evaluator, layer
from oarlock.topology.kind import KINDS, is_built_in
from oarlock.topology.kinds.terms import OPERATORS, PROJECTIONS
from oarlock.topology.metrics import METRIC_KINDS

PAGE = Path(__file__).with_name("paddle.md")
START = "<!-- Written by `make paddle-table`, to the end of the page. -->\n"

# Types that Paddle's configs may hold, and that have no kind here.
ABSENT = {
    "layer": """bilinear_interp blockexpand conv3d cross_entropy_over_beam ctc deconv3d
        detection_output kmax_seq_score lambda_cost multibox_loss nce pad pool3d print
        roi_pool row_conv sampling_id scale_sub_region selective_fc seq_slice spp
        sub_nested_seq warp_ctc""",
}
OUR_OWN = {"gru", "layer_norm", "lstm", "multi_head_attention", "position_encoding"}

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
        "seq_text_printer": "",
    },
}
REMARKS = {"seq_text_printer": "yes, but writes no file"}


def builders(family, type):
    module = evaluator if family == "evaluator" else layer
    if type in BUILDERS[family]:
        names = BUILDERS[family][type].split()
    else:
        guesses = (f"{type}_{family}", type, f"{type}_cost")
        names = [next((name for name in guesses if name in module.__all__), type)]
    if missing := set(names) - set(module.__all__):
        raise SystemExit(f"The {family} {type!r} has no builder {missing.pop()}. Edit BUILDERS.")
    return ", ".join(f"`{module.__name__.rpartition('.')[2]}.{name}`" for name in names)


def table():
    registries = {
        "layer": {name for name, kind in KINDS.items() if is_built_in(kind)} - OUR_OWN,
        "projection": PROJECTIONS,
        "operator": OPERATORS,
        "evaluator": METRIC_KINDS,
    }
    lines = ["| Family | Type | Runs | Builder |", "|---|---|---|---|"]
    for family, running in registries.items():
        for type in sorted(running):
            runs = REMARKS.get(type, "yes")
            lines.append(f"| {family} | `{type}` | {runs} | {builders(family, type)} |")
        absent = set(ABSENT.get(family, "").split()) - set(running)
        lines += [f"| {family} | `{type}` | no | |" for type in sorted(absent)]
    return "\n".join(lines) + "\n"


def fresh_page():
    """The page's text, with the table as the registries now have it."""
    return PAGE.read_text(encoding="utf-8").partition(START)[0] + START + "\n" + table()


if __name__ == "__main__":
    PAGE.write_text(fresh_page(), encoding="utf-8")
