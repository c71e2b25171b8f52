"""Measures prediction errors by cross-validation or an external test, and reports the stored runs."""
