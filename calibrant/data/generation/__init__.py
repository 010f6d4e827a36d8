"""Running a model as a generating consumer does: the encoder, the prompt, and then steps with a cache."""
