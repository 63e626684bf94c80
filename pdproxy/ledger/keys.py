"""The names of pdproxy's keys in Redis."""

from urllib.parse import quote

FORMAT = "v1"
"""Changes with any incompatible change to keys, values or events, so that two formats never meet."""


def key_name(prefix: str, group: str, *parts: str) -> str:
    """`PREFIX:v1:{GROUP}:PART...`, from any text. The keys of one group share a Cluster slot."""
    return ":".join([prefix, FORMAT, "{" + _escape(group) + "}", *map(_escape, parts)])


def _escape(text: str) -> str:
    return quote(text, safe="/", errors="surrogatepass")
