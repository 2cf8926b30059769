"""Gateways whose own connections outlast any server behind them."""

import getpass
import grp
import os
import subprocess
from contextlib import contextmanager

import httpx
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from tests.support.serving import ROOT, SERVERS, free_port, in_process


def nginx(upstream_port, folder):
    return nginx_with(f"location / {{ proxy_pass http://127.0.0.1:{upstream_port}; proxy_buffering off; }}", folder)


@contextmanager
def nginx_with(locations, folder, upstreams=""):
    """Yields its URL."""
    subprocess.run([ROOT / "scripts/servers/serve", "nginx", "--install"], check=True)
    port, group = free_port(), grp.getgrgid(os.getgid()).gr_name
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"""daemon off; master_process off; user {getpass.getuser()} {group};
        pid {folder}/nginx.pid; events {{}}
        http {{ access_log off; {temporary} client_max_body_size 32m; client_body_buffer_size 32m;
          {upstreams} server {{ listen 127.0.0.1:{port};
            location = /nginx {{ return 200; }}
            {locations} }} }}"""
    )
    url = f"http://127.0.0.1:{port}"
    command = [SERVERS / "nginx/sbin/nginx", "-p", folder, "-c", folder / "nginx.conf", "-e", folder / "nginx.log"]
    with in_process(command, f"{url}/nginx", seconds=30):
        yield url


class Gateway:
    """It passes on the paths under `prefix`."""

    def __init__(self, upstream, prefix="/"):
        self.upstream = upstream
        self._prefix = prefix
        self._client = httpx.AsyncClient(timeout=60, trust_env=False)

    async def __call__(self, scope, receive, send):
        request, response = Request(scope, receive), JSONResponse({"detail": "Not Found"}, 404)
        if scope["path"].startswith(self._prefix):
            headers = {"content-type": "application/json", "connection": "close"}
            url, body = self.upstream + scope["path"], await request.body()
            sent = self._client.build_request(request.method, url, content=body, headers=headers)
            reply = await self._client.send(sent, stream=True)
            kind, closing = reply.headers.get("content-type"), BackgroundTask(reply.aclose)
            response = StreamingResponse(reply.aiter_bytes(), reply.status_code, None, kind, closing)
        await response(scope, receive, send)
