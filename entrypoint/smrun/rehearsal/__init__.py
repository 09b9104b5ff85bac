"""A job on this machine: a tree and a real `smrun train` for each of its hosts."""
