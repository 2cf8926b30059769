"""Pieces shared by the SGLang launchers."""

import importlib.abc
import importlib.machinery
import sys
import types


class _Meta(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Meta(name, (_Object,), {})


class _Object(metaclass=_Meta):
    def __init__(self, *args, **kwargs):
        print(f"PLACEHOLDER CALLED: {type(self).__name__}", file=sys.stderr)


class Placeholder(types.ModuleType):
    """A module in which every name exists. Calling one is logged."""

    __path__ = []

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Meta(name, (_Object,), {})


def placeholders(*packages, module=Placeholder):
    """Make GPU and vision packages importable that a text model on the CPU never calls."""

    class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
        def find_spec(self, name, path=None, target=None):
            probing = sys._getframe(2).f_code.co_name == "find_spec"  # "is it installed?" must still say no
            if name.split(".")[0] in packages and not probing:
                return importlib.machinery.ModuleSpec(name, self, is_package=True)

        def create_module(self, spec):
            return module(spec.name)

        def exec_module(self, module):
            pass

    sys.meta_path.append(Finder())


def in_process_rendezvous():
    """torch's rendezvous store listens on all interfaces, whatever --host says. One rank needs no socket."""
    import torch.distributed

    sys.modules["torch.distributed.rendezvous"]._create_c10d_store = lambda *a, **k: torch.distributed.HashStore()
