"""One module a command, each wiring together the steps that `train` uses."""
