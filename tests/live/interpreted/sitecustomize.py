"""Lets vLLM's model runner V2, whose sampler is written in Triton, run on a CPU under Triton's interpreter."""

from types import SimpleNamespace

from triton.backends import backends
from triton.runtime.interpreter import InterpreterBuilder

# vLLM only looks for this name. With TRITON_INTERPRET=1 nothing is ever compiled for it.
backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False), compiler=None)


def _splat(builder, kind, scalar, splat=InterpreterBuilder.create_splat):
    """The interpreter turns a comparison's result into integers here, and then refuses them as a mask."""
    spread = splat(builder, kind, scalar)
    spread.data = spread.data.astype(bool) if scalar.data.dtype == bool else spread.data
    return spread


InterpreterBuilder.create_splat = _splat
