"""The text of a file that a user saved: a config file, a profile or a trace."""

import json


def file_text(raw: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a BOM, or else Windows-1252. Released files use them all.

    charset-normalizer will not do: it takes a short UTF-8 file such as `models: ÉÈ` for UTF-16.
    """
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")
