"""Stages the user's code and installs its requirements."""
