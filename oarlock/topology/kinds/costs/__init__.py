"""Costs. Each gives one value a row, times that row's weight if it has one."""
