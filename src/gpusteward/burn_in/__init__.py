"""`burn-in`: load tests on a host's idle GPUs, each judged against like GPUs."""
