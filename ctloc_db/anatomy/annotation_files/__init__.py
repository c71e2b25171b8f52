"""Readers of annotation files: tables, segmentations and markups."""
