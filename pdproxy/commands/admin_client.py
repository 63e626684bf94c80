"""Finds a proxy's admin listener, and calls it."""

import argparse
import json
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any

from yarl import URL

from pdproxy.common.values import canonical_url
from pdproxy.config import ConfigError, sources

_TIMEOUT_S = 15.0
_MAX_ANSWER_BYTES = 64 * 1024**2
_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}


class AdminError(Exception):
    """The proxy could not be asked, or it refused."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON in place of text.")
    group = parser.add_argument_group(
        "Which proxy to ask",
        "Any replica will do. Without these flags, the command reads the same\n"
        "PDPROXY_* variables as `pdproxy serve`, and then tries 127.0.0.1:29000.",
    )
    group.add_argument("--admin-url", metavar="URL", help="The admin listener, such as http://proxy:29000.")
    group.add_argument("--admin-port", metavar="PORT", help="The admin listener's port on this host.")
    group.add_argument(
        "--admin-token", metavar="TOKEN", help="The admin token. PDPROXY_ADMIN_TOKEN keeps it out of `ps`."
    )
    group.add_argument("--config", type=Path, metavar="FILE", help="Read these from the proxy's config file.")


class AdminClient:
    def __init__(self, arguments: argparse.Namespace) -> None:
        """Raises ConfigError."""
        flags = {name: value for name in ("admin_port", "admin_token") if (value := getattr(arguments, name))}
        try:
            admin = sources.load_admin(flags, sources.config_file(arguments.config))
        except ConfigError as error:
            # A broken config file is one of the things that these commands are needed for.
            if not (arguments.admin_url or arguments.admin_port):
                raise ConfigError(f"{error} (to do without the file, give --admin-port)") from None
            admin = sources.load_admin(flags, None)
        host = _EVERY_ADDRESS.get(admin.admin_host, admin.admin_host)
        self.url = URL.build(scheme="http", host=host, port=admin.admin_port)
        if arguments.admin_url:
            try:
                self.url = URL(canonical_url(arguments.admin_url))
            except ValueError as error:
                raise ConfigError(f"--admin-url: {error}") from None
        token = admin.admin_token
        self._headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}

    def get(self, path: str, **query: str) -> dict[str, Any]:
        return self._call("GET", (self.url / path).with_query(query), None)

    def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        return self._call("POST", self.url / path, json.dumps(body))

    def _call(self, method: str, url: URL, body: str | None) -> dict[str, Any]:
        connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
        try:
            with closing(connect(url.raw_host or "", url.port, timeout=_TIMEOUT_S)) as connection:
                connection.request(
                    method, url.raw_path_qs, body, self._headers | {"Content-Type": "application/json"}
                )
                response = connection.getresponse()
                status, raw = response.status, response.read(_MAX_ANSWER_BYTES)
        except (OSError, HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise AdminError(
                f"no answer from {self.url} ({cause}). Name the proxy with --admin-url or --admin-port."
            ) from None
        try:
            answer = json.loads(raw)
            if status == 200 and isinstance(answer, dict):
                return answer
            code, message = answer["error"]["code"], answer["error"]["message"]
        except (ValueError, LookupError, TypeError):
            code, message = "unknown_route", ""
        if code == "unknown_route":
            raise self._wrong_listener()
        if status == 401:
            message = "the admin token is missing or wrong. Set PDPROXY_ADMIN_TOKEN, or give --admin-token."
        raise AdminError(message)

    def activity(self) -> dict[str, Any]:
        """An earlier release's answer lacks fields that the commands need, such as `since_s`."""
        if "since_s" not in (answer := self.get("admin/activity")):
            raise self._wrong_listener()
        return answer

    def _wrong_listener(self) -> AdminError:
        return AdminError(
            f"{self.url} is not the admin listener of pdproxy 0.3 or later. Is it the client port?"
        )
