"""Keeping credentials out of URLs, which are copied into runs, results and W&B."""

import re
from urllib.parse import unquote

from scoresteer.errors import UserError

# Digits alone after the colon are a port. A password may hold slashes, as S3's secret keys do.
PASSWORD = re.compile(r"://[^/:\s]*:(?!\d+/)[^@\s]*@")
# Other schemes put no secret there: sftp://user@host, abfs://container@account.
HTTP_USER = re.compile(r"https?://[^/?#\s]*@", re.IGNORECASE)
SECRET_NAME = re.compile(
    r"token|secret|passw|pwd|credential|signature|auth(?!or$)|key|jwt|session|hmac|ticket|^(sig|sas|code|pass)$",
    re.IGNORECASE,
)
OPAQUE_VALUE = re.compile(r"(?=.*\d)[\w+/=~.%-]{20,}")
# Their long values name a file or its version.
PUBLIC_NAMES = ("file", "filename", "generation", "name", "path", "ref", "revision", "version", "versionid")


def check_url(name: str, text: str) -> None:
    """Refuse `text`, the value of the key or option `name`, if it is a URL that holds a credential.

    The message does not repeat the URL. Text that is no URL passes.
    """
    if "://" in text and (PASSWORD.search(text) or HTTP_USER.search(text) or _has_secret_query(text)):
        raise UserError(
            f"{name} holds a password or token, which would be copied into the run, its checkpoints and W&B. "
            "Give the plain URL, and put the credentials in fsspec's configuration."
        )


def _has_secret_query(url: str) -> bool:
    query = re.search(r"[?#](.*)", url)
    for parameter in re.split(r"[&;#?]", query[1]) if query else ():
        name, equals, value = unquote(parameter).partition("=")
        if not equals:  # a bare token, or else the rest of a glob such as train-??.tar
            if re.fullmatch(r"[\w-]{20,}", name):
                return True
        elif SECRET_NAME.search(name) or (name.lower() not in PUBLIC_NAMES and OPAQUE_VALUE.fullmatch(value)):
            return True
    return False
