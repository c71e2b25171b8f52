"""The client's methods, with one module for each method group."""
