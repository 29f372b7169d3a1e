"""Speed, measured as ratios between contenders in one run."""
