"""Config files and options become a Job, its variables and its arguments."""
