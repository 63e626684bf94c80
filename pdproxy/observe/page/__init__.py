"""The status page: one document with its style and script inside. Its script asks for the data."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

_SCRIPTS = ("format.js", "overview.js", "misses.js", "sides.js", "pools.js", "requests.js", "main.js")


@cache
def document() -> tuple[bytes, dict[str, str]]:
    """The body and the headers. The policy lets nothing run or load but what is put together here."""
    style, script = _read("style.css"), "\n".join(map(_read, _SCRIPTS))
    html = _read("index.html").replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    headers = {
        "Content-Type": "text/html; charset=utf-8",
        "Content-Security-Policy": policy,
        "Cache-Control": "no-cache",
        "X-Content-Type-Options": "nosniff",
    }
    return html.encode(), headers


def _read(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
