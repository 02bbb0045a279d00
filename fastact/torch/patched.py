"""The classes of patched modules, by library and class name. Pickles refer to them here.

>>> from fastact.torch.patched import timm_Mish, torch_RMSNorm, transformers_LlamaRMSNorm
"""

import pkgutil

from fastact.torch._modules import REPLACEMENTS
from fastact.torch._patch import get_exported_name, get_patched_class


def __getattr__(name: str) -> type:
    """Imports transformers or timm only when one of its classes is requested."""
    for path in REPLACEMENTS:
        if get_exported_name(path) == name:
            return get_patched_class(pkgutil.resolve_name(path))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
