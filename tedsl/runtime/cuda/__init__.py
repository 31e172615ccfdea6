"""Running CUDA C: on a GPU through either launcher, or in the emulator."""

from tedsl.runtime.cuda.launcher import synchronize, use_stream

__all__ = ["synchronize", "use_stream"]
