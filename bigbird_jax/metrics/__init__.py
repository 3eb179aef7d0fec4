"""How a summary is scored."""
