"""Update rules: the ways from gradients to new weights, and the wrappers around them."""
