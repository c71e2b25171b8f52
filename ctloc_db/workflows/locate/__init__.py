"""Predicts the body positions of scans."""
