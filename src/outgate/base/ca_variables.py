"""The variables in which tools look for a bundle of trusted roots, and which of a bundle's are ours."""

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
    """The gateway's, each in PEM. There are several while a CA is rotated."""
    return [_BEGIN + rest for rest in bundle.partition(OWN_CA_MARK)[2].split(_BEGIN)[1:]]
