"""Hugging Face TGI 2.0.4 and 3.3.7 on the wire, faults included, over a real transformers model.

It was written from TGI's source and shares no code with the adapter that it tests. Comments name the source file
that a rule follows: `*.rs` is under `router/src/`, and `*.py` under `server/text_generation_server/`.
What is not simulated answers 501: tools, JSON grammars, most regexes, `best_of` and watermarks.
"""

from .app import create_app
from .network import DEFAULT_MODEL, load
from .settings import VERSIONS

__all__ = ["DEFAULT_MODEL", "VERSIONS", "create_app", "load"]
