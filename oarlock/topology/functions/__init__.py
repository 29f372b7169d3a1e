"""Users' own JAX functions and models, as layers of a topology."""
