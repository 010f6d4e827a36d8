"""What each runtime wants of an INT8 graph."""
