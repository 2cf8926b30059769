"""Serve the stand-in on loopback: over a llama-server and its GGUF file, or else as the runner of safetensors."""

import argparse

import uvicorn

from .app import create_app
from .llama_server import LlamaServer
from .modelfile import Modelfile

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--name", required=True)
parser.add_argument("--llama-server", nargs=2, metavar=("URL", "GGUF"))
parser.add_argument("--modelfile", default="", help="its text; only PARAMETER lines count")
parser.add_argument("--version", default="0.33.0")
parser.add_argument("--names-repeats", action="store_true", help="the repeat limit of later releases")
options = parser.parse_args()
if options.llama_server:
    runner = LlamaServer(*options.llama_server, names_repeats=options.names_repeats)
else:
    from .mlx import Mlx  # torch is slow to import

    runner = Mlx(options.name)
app = create_app(runner, options.name, Modelfile(options.modelfile), options.version)
uvicorn.run(app, host="127.0.0.1", port=options.port, log_level="warning")
