"""What can be known of shapes before a model runs."""
