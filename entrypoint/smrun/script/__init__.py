"""What the user's code says, read without running it."""
