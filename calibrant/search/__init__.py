"""The choice of a precision for each layer."""
