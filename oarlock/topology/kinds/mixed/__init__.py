"""Mixed layers, and the projections and operators that they sum."""
