"""Import ONNX models as tensor expressions, or run them through ONNX's backend interface."""

from tedsl.errors import install_line as _install_line

try:
    import onnx as _onnx  # noqa: F401
except ImportError as error:
    raise ImportError(f"tedsl.onnx needs the onnx package: {_install_line('onnx')}") from error

from tedsl.onnx._backend import Backend
from tedsl.onnx._folding import UnsupportedError
from tedsl.onnx._model import Model, from_onnx

__all__ = ["Backend", "Model", "UnsupportedError", "from_onnx"]
