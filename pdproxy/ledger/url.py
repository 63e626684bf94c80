"""What a Redis URL says: which servers, how they are arranged, and how to be let in."""

import ssl
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

Topology = Literal["standalone", "sentinel", "cluster"]

_TOPOLOGIES: dict[str, Topology] = {"": "standalone", "sentinel": "sentinel", "cluster": "cluster"}
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_FORMS = (
    "write redis://HOST:6379/0, redis+sentinel://HOST:26379,HOST:26379/MASTER_NAME or "
    "redis+cluster://HOST:6379,HOST:6379, with rediss in place of redis for TLS"
)
_ESCAPES = "in a password, write / as %2F, ? as %3F and # as %23"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Login:
    username: str | None = None
    password: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class RedisUrl:
    topology: Topology
    addresses: tuple[Address, ...]
    """The server, the Sentinels, or some nodes of the cluster."""
    master_name: str
    db: int
    login: Login
    sentinel_login: Login
    tls: ssl.SSLContext | None
    tls_files: dict[str, str]
    """By redis-py's names for them."""


def parse_url(text: str) -> RedisUrl:
    """Raise ValueError for a bad URL. The message quotes none of it: any part may be a stray password."""
    scheme, _, rest = text.strip().partition("://")
    protocol, _, arrangement = scheme.lower().partition("+")
    if protocol not in ("redis", "rediss") or arrangement not in _TOPOLOGIES:
        raise ValueError(f"the Redis URL has an unknown scheme; {_FORMS}")
    if "#" in rest:
        raise ValueError(f"the Redis URL holds a #; {_ESCAPES}")
    topology, secure = _TOPOLOGIES[arrangement], protocol == "rediss"
    rest, _, query = rest.partition("?")
    authority, _, path = rest.partition("/")
    userinfo, _, hosts = authority.rpartition("@")
    username, _, password = userinfo.partition(":")
    if username and not password:
        raise ValueError("the Redis URL has a user but no password; write :PASSWORD@ or USER:PASSWORD@")

    addresses = _addresses(hosts, topology)
    master_name, db = _path(path, topology)
    options = _options(query, secure, topology)
    tls_files = {name: options[name] for name in _TLS_OPTIONS if name in options}
    return RedisUrl(
        topology=topology,
        addresses=addresses,
        master_name=master_name,
        db=db,
        login=Login(unquote(username) or None, unquote(password) or None),
        sentinel_login=Login(options.get("sentinel_username"), options.get("sentinel_password")),
        tls=_tls_context(tls_files) if secure else None,
        tls_files=tls_files,
    )


def _addresses(hosts: str, topology: Topology) -> tuple[Address, ...]:
    addresses = []
    for host in hosts.split(","):
        try:
            parts = urlsplit("//" + host.strip())
            port = parts.port
        except ValueError:
            raise ValueError(
                f"the Redis URL has a bad host or port; write HOST:PORT, and {_ESCAPES}"
            ) from None
        if not parts.hostname:
            raise ValueError(f"the Redis URL lacks a host; {_FORMS}; {_ESCAPES}")
        addresses.append(Address(parts.hostname, port or (26379 if topology == "sentinel" else 6379)))
    if topology == "standalone" and len(addresses) > 1:
        raise ValueError("a Redis URL with several hosts needs redis+sentinel:// or redis+cluster://")
    return tuple(addresses)


def _path(path: str, topology: Topology) -> tuple[str, int]:
    master_name, db = "", path.strip("/")
    if topology == "sentinel":
        master_name, _, db = db.partition("/")
        if not master_name:
            raise ValueError(
                "the Redis URL lacks the master's name; write redis+sentinel://HOSTS/MASTER_NAME"
            )
    if db and not db.isdecimal():
        raise ValueError(f"the Redis URL's database must be a number, as in /0; {_ESCAPES}")
    if topology == "cluster" and int(db or 0):
        raise ValueError("Redis Cluster has only database 0; remove the number from the URL")
    return unquote(master_name), int(db or 0)


def _options(query: str, secure: bool, topology: Topology) -> dict[str, str]:
    # Not parse_qs, which would turn a password's + into a space.
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    options = {name: unquote(value) for name, _, value in pairs}
    known = (_TLS_OPTIONS if secure else ()) + (_SENTINEL_OPTIONS if topology == "sentinel" else ())
    if not options.keys() <= set(known):
        raise ValueError(
            f"the Redis URL has an option that does not apply; rediss takes {', '.join(_TLS_OPTIONS)}, "
            f"and Sentinel takes {', '.join(_SENTINEL_OPTIONS)}"
        )
    return options


def _tls_context(files: dict[str, str]) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=files.get("ssl_ca_certs"))
        if "ssl_certfile" in files:
            context.load_cert_chain(files["ssl_certfile"], files.get("ssl_keyfile"))
    except OSError as error:
        names = " and ".join(files)
        raise ValueError(f"the Redis URL's {names} must name readable PEM files: {error.strerror}") from None
    return context
