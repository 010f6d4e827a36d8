"""The memory that activations need."""
