"""What a model must reach, and what follows from its verdict."""
