"""TLS for the connections that pdproxy opens."""

import ssl
from pathlib import Path


def client_context(ca_file: Path | str | None) -> ssl.SSLContext:
    """Trust the certificates in `ca_file`, or the system's. Raises OSError if the file holds none."""
    context = ssl.create_default_context(cafile=ca_file)
    if ca_file:
        # From Python 3.13 the default refuses a CA without key identifiers, which many clusters still have.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
