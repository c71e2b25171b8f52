"""Fits, trains and selects models."""
