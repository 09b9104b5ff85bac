"""What is really here: GPUs, driver, memory, disks, EFA and the installed stack."""
