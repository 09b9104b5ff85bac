"""The little that runs in the training interpreter. It needs only the standard library and the stack."""
