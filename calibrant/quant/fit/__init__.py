"""From statistics to scales and integer weights."""
