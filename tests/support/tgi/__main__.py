"""Serve the simulator on loopback. The flags are named as on TGI's launcher."""

import argparse

import uvicorn

from . import DEFAULT_MODEL, VERSIONS, create_app, load

parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
parser.add_argument("--version", choices=VERSIONS, required=True)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--model", dest="model_id", default=DEFAULT_MODEL)
parser.add_argument("--max-top-n-tokens", type=int)
parser.add_argument("--max-input-tokens", type=int)
parser.add_argument("--max-total-tokens", type=int)
parser.add_argument("--enable-prefill-logprobs", action="store_true")
parser.add_argument("--api-key")
parser.add_argument("--no-flash", dest="flash", action="store_false", help="act as the CausalLM fallback")
options = vars(parser.parse_args())
port = options.pop("port")
uvicorn.run(create_app(*load(options["model_id"]), **options), host="127.0.0.1", port=port, log_level="warning")
