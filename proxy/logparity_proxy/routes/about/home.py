"""`GET /`: one page that is the same for everybody, and so needs no key. Its script asks for all the rest."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response


async def home(request: Request) -> Response:
    page, policy = _page()
    return HTMLResponse(page, headers={"content-security-policy": policy})


@cache
def _page() -> tuple[str, str]:
    """With a policy under which it runs its own script alone, and reaches only this proxy."""
    markup, script = (files(__package__).joinpath(f"home.{kind}").read_text("utf-8") for kind in ("html", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    allowed = f"script-src 'sha256-{digest}'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
    policy = f"default-src 'none'; {allowed}; form-action 'none'; frame-ancestors 'none'"
    return markup.replace("<script></script>", f"<script>{script}</script>"), policy
