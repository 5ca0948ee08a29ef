"""The environment variables in which tools look for trusted roots, and the mark before our own in a
bundle.
"""

OWN_CA_MARK = b"# Above: the system's roots. Below: the CA of an Outgate gateway.\n"
_BEGIN = b"-----BEGIN CERTIFICATE-----"

BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "npm_config_cafile",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)


def own_certificates(bundle: bytes) -> list[bytes]:
    """Return the gateway's own certificates in PEM. There are several while a CA is being rotated."""
    return [_BEGIN + rest for rest in bundle.partition(OWN_CA_MARK)[2].split(_BEGIN)[1:]]
