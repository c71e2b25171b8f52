"""The HTTP API: each route validates its arguments and calls the client."""
