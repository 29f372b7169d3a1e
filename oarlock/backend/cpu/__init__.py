"""Forms of XLA's own operations that suit the CPU: for tables, sequences and small steps."""
