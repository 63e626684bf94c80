"""The text of a file that a user saved, such as a config file, a profile or a trace."""

import json

NOT_TEXT = "this is not UTF-8 or UTF-16 text. Correct any stray character, or save the file as UTF-8"


def file_text(raw: bytes, errors: str = "strict") -> str:
    """Raises a ValueError that names the line. No other encoding is guessed, since that garbles names."""
    try:
        return raw.decode(json.detect_encoding(raw), errors)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise ValueError(f"line {line}: {NOT_TEXT}") from None
