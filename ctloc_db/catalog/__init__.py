"""The stored volumes, their copies and their patients, and the context through which workflows reach them."""
