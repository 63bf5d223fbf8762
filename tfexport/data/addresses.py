"""Where a camera or a remote file is."""

import re
import string
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import quote

from tfexport.core.errors import BadInput
from tfexport.core.images import IMAGE_SUFFIXES
from tfexport.core.passwords import masked

_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https")
_HOST = re.compile(r"(\[[^\]]*\]|[^:@/?#]*)(:\d{0,5})?([/?#]|$)")
_NUMERIC = re.compile(r"(\[[^\]]*\]|\d+(\.\d+){3})(:\d+)?")
_LONGEST_STEM = 100


@dataclass(frozen=True)
class Device:
    """A camera on this machine: its index, or its path under /dev."""

    name: int | str

    def __str__(self) -> str:
        return str(self.name)

    @property
    def stem(self) -> str:
        return f"camera{self.name}" if isinstance(self.name, int) else PurePosixPath(self.name).name


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    shown: str  # with no password
    number: int = 1  # among those that are shown alike

    @classmethod
    def parse(cls, text: str) -> "Address":
        scheme, _, rest = text.strip().partition("://")
        if (scheme := scheme.lower()) not in _SCHEMES:
            raise BadInput(f"tfexport opens no {scheme[:20]}:// address.", f"Use one of {', '.join(_SCHEMES)}.")
        account, place = _split(rest, scheme)
        if not (host := _HOST.match(place)) or not host[1]:
            raise BadInput(
                f"this {scheme} address has no valid host.", f"Write {scheme}://user:password@host:port/path."
            )
        escaped = _quoted(re.sub("%(?![0-9A-Fa-f]{2})", "%25", account), ":%") + "@" * bool(account)
        shown = masked(place).replace("@", "%40").replace(" ", "%20")
        return cls(f"{scheme}://{escaped}{_quoted(place, string.punctuation)}", f"{scheme}://{shown}")

    def __str__(self) -> str:
        return self.shown if self.number == 1 else f"{self.shown} ({self.number})"

    @property
    def scheme(self) -> str:
        return self.shown.partition(":")[0]

    @property
    def is_image(self) -> bool:
        """Some cameras call their stream faststream.jpg."""
        name = self.shown.lower().partition("?")[0].rpartition("/")[2]
        return self.scheme.startswith("http") and PurePosixPath(name).suffix in IMAGE_SUFFIXES and "stream" not in name

    @property
    def stem(self) -> str:
        place = re.sub(r"(/[^/]*)\.[A-Za-z]\w{1,3}$", r"\1", self.shown.partition("://")[2])
        return re.sub(r"[^\w.]+", "-", place, flags=re.ASCII)[-_LONGEST_STEM:].strip("-.") or "camera"


def _split(rest: str, scheme: str) -> tuple[str, str]:
    """The account, and all from the host on. A password may hold a / or a #, and a path an @."""
    authority, tail = re.split("(?=[/?#])|$", rest, maxsplit=1)
    account, _, host = authority.rpartition("@")
    if "@" not in tail or _NUMERIC.fullmatch(host) or not set(authority) & set(":@"):
        return account, host + tail
    ends = [it.start() for it in re.finditer("@", rest) if _HOST.match(rest, it.end())]
    if len(ends) == 1 and not re.fullmatch(r"[^:@]*:\d+", authority):
        return rest[: ends[0]], rest[ends[0] + 1 :]
    raise BadInput(  # a guess could send the password to another host
        f"it is unclear where the host of this {scheme} address begins.",
        "In a password or a path, write @ as %40. In a password, write / as %2F, ? as %3F and # as %23.",
    )


def _quoted(text: str, safe: str) -> str:
    return quote(text, safe, errors="surrogateescape")
