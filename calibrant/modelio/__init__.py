"""Users' model files, into the store and out of it."""
