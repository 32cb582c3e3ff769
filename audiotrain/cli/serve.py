"""`serve MODEL ...`: a web page and an OpenAI-compatible server."""

import argparse
import importlib.util
import os

from audiotrain.cli.options import add_loading_arguments
from audiotrain.cli.starting import importing_torch
from audiotrain.serve.options import API_KEY_VARIABLE, ServerOptions
from audiotrain.utils.errors import UserError


def main(argv: list[str]) -> None:
    args = _parser().parse_intermixed_args(argv)
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise UserError('serve needs FastAPI and uvicorn. Install them: pip install ".[serve]"')
    options = ServerOptions(
        host=args.host,
        port=args.port,
        api_key=args.api_key or os.environ.get(API_KEY_VARIABLE, ""),
        allowed_hosts=tuple(args.allow_host),
        max_requests=args.max_requests,
        batch_size=args.batch_size,
        max_duration=args.max_duration,
    )
    with importing_torch():
        from audiotrain.serve.server import serve

    loading = {
        name: getattr(args, name) for name in ("checkpoint", "device", "weights", "precision", "base", "plugins")
    }
    serve(args.sources, options, loading, args.solver)


def _parser() -> argparse.ArgumentParser:
    usual = ServerOptions()
    parser = argparse.ArgumentParser(
        prog="python -m audiotrain serve", description="Hear models, runs and data in a browser, or from other apps."
    )
    parser.add_argument("sources", nargs="+", metavar="MODEL", help="a model or a run, or a folder of data")
    parser.add_argument("--host", default=usual.host, help="any other than a loopback address needs an API key")
    parser.add_argument("--port", type=int, default=usual.port, help=f"by default {usual.port}; 0 takes a free one")
    parser.add_argument("--api-key", metavar="KEY", help=f"other users of this machine cannot see ${API_KEY_VARIABLE}")
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="a name that a proxy reaches it by"
    )
    parser.add_argument(
        "--max-requests", type=int, default=usual.max_requests, metavar="N", help="playing or waiting; more get 429"
    )
    parser.add_argument("--batch-size", type=int, default=usual.batch_size, metavar="N", help="requests made at once")
    parser.add_argument("--max-duration", type=float, default=usual.max_duration, metavar="SECONDS", help="of music")
    parser.add_argument("--solver", help="data: audit it as this solver would, such as tts/voice")
    add_loading_arguments(parser, runs_it=True)
    return parser
