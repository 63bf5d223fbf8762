"""Keeping a camera's password out of every message and file."""

import re

_ADDRESS = re.compile(r"\b((?:rtsp|rtmp|http)s?:/+)(\S*)", re.IGNORECASE)  # as a path, it has lost a slash
_SECRET = re.compile(r"((?:pas|pw|psw|token|secret|key|auth|sig|cred)[\w-]{0,20}=)[^&;]*", re.IGNORECASE)


def masked(query: str) -> str:
    return _SECRET.sub(r"\1***", query)


def without_passwords(text: str) -> str:
    return _ADDRESS.sub(lambda it: it[1] + masked(it[2]).rpartition("@")[2], text)
