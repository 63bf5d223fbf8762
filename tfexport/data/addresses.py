"""Where a camera or a remote file is."""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import quote

from tfexport.core.errors import BadInput
from tfexport.core.images import IMAGE_SUFFIXES
from tfexport.core.passwords import without_passwords

_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https")
_HOST = re.compile(r"(\[[^\]]*\]|[^:@/?#]*)(:\d{0,5})?([/?#]|$)")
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
        account, at, place = rest.rpartition("@")
        if not at or _HOST.match(rest):
            account, at, place = "", "", rest
        if not (host := _HOST.match(place)) or not host[1]:
            raise BadInput(
                f"this {scheme} address has no valid host.", f"Write {scheme}://user:password@host:port/path."
            )
        # People paste a password as it is, with a / or a # that would end the host's name.
        escaped = quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", account), ":%", errors="surrogateescape")
        return cls(f"{scheme}://{escaped}{at}{place}", without_passwords(f"{scheme}://{place}"))

    def __str__(self) -> str:
        return self.shown if self.number == 1 else f"{self.shown} ({self.number})"

    @property
    def scheme(self) -> str:
        return self.shown.partition(":")[0]

    @property
    def is_image(self) -> bool:
        """A query may turn the same path into a stream."""
        return self.scheme.startswith("http") and PurePosixPath(self.shown).suffix.lower() in IMAGE_SUFFIXES

    @property
    def stem(self) -> str:
        place = re.sub(r"(/[^/]*)\.[A-Za-z]\w{1,3}$", r"\1", self.shown.partition("://")[2])
        return re.sub(r"[^\w.]+", "-", place, flags=re.ASCII)[-_LONGEST_STEM:].strip("-.") or "camera"
