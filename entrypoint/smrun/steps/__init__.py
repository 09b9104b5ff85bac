"""The steps of a job, which `train` takes in order and the other commands borrow."""
