"""Where tests marked ``cuda`` run their kernels: in the emulator, or under ``make gpu`` on a GPU."""

import os

CUDA = "cuda" if os.environ.get("TEDSL_TEST_GPU") else "cuda -emulate"
