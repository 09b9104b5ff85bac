"""What every part shares: errors, records, the log, secrets and text files."""
