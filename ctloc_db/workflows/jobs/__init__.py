"""Background jobs: queueing, running, and polling the sources that produce them."""
