"""Arrays in and out, kernels, caches, tuning records and device launchers."""
