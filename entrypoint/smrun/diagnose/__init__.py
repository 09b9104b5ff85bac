"""Evidence becomes a Verdict."""
