"""``op`` makes a function that is written with ``tedsl.ops`` a JAX function. See docs/jax.md."""

from tedsl.errors import install_line as _install_line

try:
    import jax as _jax  # noqa: F401
except ImportError as error:
    raise ImportError(f"tedsl.jax needs JAX: {_install_line('jax')}") from error

from tedsl.jax._operators import op

__all__ = ["op"]
