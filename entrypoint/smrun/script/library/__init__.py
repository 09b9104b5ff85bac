"""What the installed libraries define, read from their source and never imported."""
