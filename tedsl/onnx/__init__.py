"""Import ONNX models as tensor expressions, or run them through ONNX's backend interface."""

try:
    import onnx as _onnx  # noqa: F401
except ImportError as error:
    raise ImportError("tedsl.onnx needs the onnx package: pip install 'tedsl[onnx]'") from error

from tedsl.onnx._backend import Backend
from tedsl.onnx._folding import UnsupportedError
from tedsl.onnx._model import Model, from_onnx

__all__ = ["Backend", "Model", "UnsupportedError", "from_onnx"]
