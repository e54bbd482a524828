"""Keeping the signatures and passwords of URLs out of what is printed or stored."""

import re

_USER = re.compile(r"(?<=://)[^\s/?@:]*:[^\s/?]*@")
# It ends where the next dataset or URL begins, and leaves a sentence its punctuation.
_QUERY = re.compile(r"""(https?://[^\s?'"]*\?)(?:(?!::|,https?://)[^\s'"])*(?<![;:,.)])""")


def without_secrets(text: str) -> str:
    return _QUERY.sub(r"\1***", _USER.sub("***@", text)) if "://" in text else text
