"""Each module's `measure(bench)` prints its tables."""
