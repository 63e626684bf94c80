"""Finds the client keys that an edit has removed from a config file which cannot be loaded.

A rejected file changes no setting, with one exception: a key that was deleted from it stops working. An
operator who revokes a leaked key must not be undone by a typo elsewhere in the same edit. The file may not
even be valid YAML, so its text is searched. A key counts as deleted only if it appears nowhere in the text,
so a misspelled or misplaced section locks nobody out.
"""

import os
import re

from pydantic import SecretStr

from pdproxy.common.text import file_text
from pdproxy.settings import Settings

_COMMENT = re.compile(r"(?:^|\s)#.*")
_SECTIONS = {"api_keys": re.compile(r"(?i)api[-_]keys\W*:"), "tenants": re.compile(r"(?i)tenants\W*:")}


def without_deleted_keys(settings: Settings, accepted: bytes, rejected: bytes) -> tuple[Settings, int]:
    """`settings` came from the file `accepted`. Returns them without the deleted keys, and the count."""
    before, after = _text(accepted), _text(rejected)
    deleted = 0

    def kept(keys: list[SecretStr], section: str) -> list[SecretStr]:
        nonlocal deleted
        if not _SECTIONS[section].search(after):  # An empty or unrelated file says nothing about keys.
            return keys
        left = [key for key in keys if _holds(after, key) or not _holds(before, key)]
        deleted += len(keys) - len(left)
        return left

    tenants = {
        name: tenant.model_copy(update={"keys": kept(tenant.keys, "tenants")})
        for name, tenant in settings.tenants.items()
    }
    api_keys = kept(settings.api_keys, "api_keys")
    return settings.model_copy(update={"api_keys": api_keys, "tenants": tenants}), deleted


def _text(contents: bytes) -> str:
    """Keys are ASCII, so they can be found in a file that was rejected for its encoding."""
    return os.path.expandvars(_COMMENT.sub("", file_text(contents, errors="replace")))


def _holds(text: str, key: SecretStr) -> bool:
    """Whether the key stands in the text by itself, and not as a part of a longer key."""
    return re.search(rf"(?<![\w-]){re.escape(key.get_secret_value())}(?![\w-])", text) is not None
