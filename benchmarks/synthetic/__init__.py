"""Large inputs, generated from the real scans and cached in the work directory."""
