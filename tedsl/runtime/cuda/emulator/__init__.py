"""Runs unchanged CUDA C text on the CPU, and checks and counts all that it does."""
