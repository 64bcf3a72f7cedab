"""The server's side of TLS, from vLLM's flags."""

import ssl
from pathlib import Path
from typing import NoReturn

from sluice.errors import PlanError


def tls_context(
    ssl_certfile: Path | None = None,
    ssl_keyfile: Path | None = None,
    ssl_ca_certs: Path | None = None,
    ssl_cert_reqs: int = ssl.CERT_NONE,
    ssl_ciphers: str | None = None,
) -> ssl.SSLContext | None:
    """None if no flag asks for TLS."""
    if ssl_certfile is None:
        if ssl_keyfile or ssl_ca_certs or ssl_cert_reqs or ssl_ciphers:
            raise PlanError("TLS needs --ssl-certfile")
        return None
    if ssl_cert_reqs not in list(ssl.VerifyMode):
        raise PlanError(f"--ssl-cert-reqs is {ssl_cert_reqs}; it must be 0, 1 or 2")
    if ssl_cert_reqs and not ssl_ca_certs:
        raise PlanError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates with")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(ssl_cert_reqs)
    try:
        flags = f"--ssl-certfile {ssl_certfile} with --ssl-keyfile {ssl_keyfile or ssl_certfile}"
        context.load_cert_chain(ssl_certfile, ssl_keyfile, _refuse_passphrase)
        if ssl_ca_certs:
            flags = f"--ssl-ca-certs {ssl_ca_certs}"
            context.load_verify_locations(ssl_ca_certs)
        if ssl_ciphers:
            flags = f"--ssl-ciphers {ssl_ciphers}"
            context.set_ciphers(ssl_ciphers)
    except OSError as error:
        raise PlanError(f"cannot use {flags}: {error}") from None
    return context


def _refuse_passphrase() -> NoReturn:
    """OpenSSL would wait for one on the terminal."""
    raise PlanError("the key for TLS is encrypted; give --ssl-keyfile one with no passphrase")
