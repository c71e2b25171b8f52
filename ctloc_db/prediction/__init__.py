"""Re-ranking, series fit, intervals and alignment, as pure functions of arrays."""
