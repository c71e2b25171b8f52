"""Searches, lists and audits the stored volumes."""
