"""Ranks the archive by doubt, and stores corrections."""
