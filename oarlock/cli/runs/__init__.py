"""What `train`, `infer` and `export` share: data files, their columns, and a run's folder."""
