"""Patient identity: keyed hashes, and their grouping by person."""
