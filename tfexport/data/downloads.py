"""An HTTP file as a whole: an image, or a video that FFmpeg cannot read as it comes."""

import base64
import contextlib
import math
import tempfile
from collections.abc import Iterator
from http.client import HTTPException
from typing import IO
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import Request, urlopen

from tfexport.core.errors import BadInput, summary
from tfexport.core.files import MEGABYTE
from tfexport.data.addresses import Address

_SILENT_SECONDS = 15


@contextlib.contextmanager
def downloaded(address: Address, most_bytes: float = math.inf) -> Iterator[IO[bytes]]:
    parts = urlsplit(address.url)
    account, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl())
    if account:
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(unquote_to_bytes(account)).decode()}"
        )
    with tempfile.TemporaryFile() as copy:
        try:
            with urlopen(request, timeout=_SILENT_SECONDS) as response:
                if response.headers.get_content_maintype() == "multipart":
                    raise BadInput(
                        f"{address} is named as an image, but is a stream.", "Use the camera's RTSP address."
                    )
                while chunk := response.read(MEGABYTE):
                    if copy.tell() + len(chunk) > most_bytes:
                        raise BadInput(f"{address} is past the limit of {most_bytes:,} bytes.", "Scale it down.")
                    copy.write(chunk)
        except (OSError, HTTPException) as error:
            raise BadInput(
                f"{address} cannot be read: {summary(error)}.", "Check the address and the network."
            ) from None
        copy.seek(0)
        yield copy
