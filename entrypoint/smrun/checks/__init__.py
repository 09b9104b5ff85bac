"""The self-checks. One module a subject; each returns records."""
