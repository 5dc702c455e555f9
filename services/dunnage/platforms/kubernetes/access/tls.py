"""The TLS context for an API server, which trusts what Go's would."""

import re
import ssl
from dataclasses import dataclass
from tempfile import NamedTemporaryFile
from typing import Any

from dunnage.platforms.kubernetes.access import BadCredentials

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----")


@dataclass(frozen=True, slots=True, repr=False)
class Tls:
    server_name: str
    insecure: bool
    # These three are PEM. With no authority, the system's authorities are trusted.
    authority: bytes
    certificate: bytes
    key: bytes

    def context(self) -> ssl.SSLContext:
        context = _NamedContext(ssl.PROTOCOL_TLS_CLIENT)
        context.server_name, context.hostname_checks_common_name = self.server_name, False
        # Go ends a chain at any certificate that it was given, and OpenSSL by default only at a root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if self.insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif self.authority:
            self._load_authority(context)
        else:
            context.load_default_certs()
        if self.certificate:
            self._load_certificate(context)
        return context

    def _load_authority(self, context: ssl.SSLContext) -> None:
        try:
            context.load_verify_locations(cadata=b"\n".join(_CERTIFICATE.findall(self.authority)).decode())
        except (ssl.SSLError, ValueError):
            raise BadCredentials("the certificate-authority holds no certificate in PEM") from None

    def _load_certificate(self, context: ssl.SSLContext) -> None:
        try:
            # Python loads a key only from a file. Only its owner can read this one.
            with NamedTemporaryFile(buffering=0) as file:
                file.write(self.certificate + b"\n" + self.key)
                context.load_cert_chain(file.name, password=lambda: b"")
        except ssl.SSLError:
            cause = "the client certificate and key are not a matching pair in PEM without a passphrase"
            raise BadCredentials(cause) from None
        except OSError as error:
            cause = f"a client certificate needs a folder for temporary files: {error}"
            raise BadCredentials(cause) from None


class _NamedContext(ssl.SSLContext):
    """Applies `tls-server-name` however the connection is made. The SOCKS connector cannot pass it on."""

    server_name = ""

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        options["server_hostname"] = self.server_name or options.get("server_hostname")
        return super().wrap_bio(*arguments, **options)
