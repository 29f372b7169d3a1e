"""Reading and mapping in background threads and processes."""
