"""From a data file to a run's folder and its predictions: the commands' work, and `auto`'s."""
