"""Lets vLLM's model runner V2, whose sampler is written in Triton, run on a CPU under Triton's interpreter."""

from types import SimpleNamespace

from triton.backends import backends

# vLLM only looks for this name. With TRITON_INTERPRET=1 nothing is ever compiled for it.
backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False), compiler=None)
