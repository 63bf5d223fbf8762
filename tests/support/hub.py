"""The one model that the tests download. `make test` fetches it beforehand, since no test reaches another host."""

from pathlib import Path

from huggingface_hub import constants, snapshot_download

DETR = "facebook/detr-resnet-50"


def detr_folder(download=False):
    return Path(snapshot_download(DETR, allow_patterns=["*.json", "*.safetensors"], local_files_only=not download))


if __name__ == "__main__":
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 3600)  # one of many days overflows its client
    detr_folder(download=True)
