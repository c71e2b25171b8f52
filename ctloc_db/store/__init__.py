"""Schema, queries and the embedded server. No other package contains SQL."""
