"""Aligns two scans, and finds a scan's priors."""
