"""Follows a script from its first line, with what is known of each value, and records what it would do."""
