"""From a reader to batches, and finding the place in them again on a resume."""
