"""From schedules and Python functions to kernels: ``build``, ``auto_schedule`` and ``jit``."""
