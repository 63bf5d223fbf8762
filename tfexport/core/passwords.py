"""Keeping a camera's password out of every message and file."""

import re

_ADDRESS = re.compile(r"\b((?:rtsp|rtmp|http)s?:/+)(\S*)", re.IGNORECASE)  # as a path, it has lost a slash
_SECRET = re.compile(r"((?:pass|pwd|pw|token|secret|key|auth|sig|credential)[\w-]{0,20}=)[^&;]*", re.IGNORECASE)


def without_passwords(text: str) -> str:
    return _ADDRESS.sub(lambda it: it[1] + _SECRET.sub(r"\1***", it[2].rpartition("@")[2]), text)
