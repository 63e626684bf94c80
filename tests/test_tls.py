import datetime
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pdproxy.common.tls import client_context


def test_a_ca_without_key_identifiers_is_trusted_under_the_strict_default_of_new_pythons(
    tmp_path, monkeypatch
):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)

    def certificate(name, extension):
        names = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("ca", name))
        day = datetime.timedelta(1)
        builder = x509.CertificateBuilder(*names, key.public_key(), len(name), now - day, now + day)
        signed = builder.add_extension(extension, critical=True).sign(key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM)

    (tmp_path / "ca").write_bytes(certificate("ca", x509.BasicConstraints(ca=True, path_length=None)))
    (tmp_path / "server").write_bytes(
        certificate("api", x509.SubjectAlternativeName([x509.DNSName("api")]))
        + key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    )
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(tmp_path / "server")

    def strict_default(cafile):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cafile)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    def shake_hands(context, name="api"):
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = context.wrap_bio(down, up, server_hostname=name)
        for side in (client, server_context.wrap_bio(up, down, server_side=True)):
            with pytest.raises(ssl.SSLWantReadError):
                side.do_handshake()
        client.do_handshake()

    monkeypatch.setattr(ssl, "create_default_context", strict_default)
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(strict_default(tmp_path / "ca"))
    shake_hands(client_context(tmp_path / "ca"))
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        shake_hands(client_context(tmp_path / "ca"), "other")
