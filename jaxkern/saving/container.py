"""The outside of a model file: safetensors, with a version, a JSON document and a checksum."""

import hashlib
import json
from os import PathLike
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxkern.io.atomic import write_atomically

VERSION = 2
# The longest header that safetensors reads, and a bound on one tensor's entry in it, in bytes.
_LONGEST_HEADER, _ENTRY = 100_000_000, 256


def write(
    path: str | PathLike[str], document: dict[str, Any], tensors: dict[str, np.ndarray]
) -> None:
    text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    # safetensors ignores strides, so each tensor must be contiguous.
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    metadata = {
        "format": "jaxkern",
        "version": str(VERSION),
        "document": text,
        "sha256": _checksum(text, tensors),
    }
    # Early releases of safetensors write a header that they cannot read, and later ones raise.
    _check_size(len(json.dumps(metadata)) + _ENTRY * len(tensors))
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def read(path: str | PathLike[str]) -> tuple[Any, dict[str, np.ndarray]]:
    with open(path, "rb") as file:
        # Eight bytes of length come before the JSON header.
        begins_well = file.read(10)[8:] == b'{"'
    if not begins_well:
        raise _foreign(path)
    try:
        with safetensors.safe_open(path, framework="numpy") as opened:
            metadata = opened.metadata() or {}
            _check_version(path, metadata)
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise damaged(path, error) from error
    text = metadata.get("document", "")
    if metadata.get("sha256") != _checksum(text, tensors):
        raise damaged(path, "its checksum differs")
    try:
        return json.loads(text), tensors
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error


def damaged(path: str | PathLike[str], cause: str | Exception) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({cause}). Copy or train it again.")


def _check_size(header: int) -> None:
    if header > _LONGEST_HEADER:
        raise ValueError(
            f"The model has {header / 1e6:,.0f} MB of text, and a model file holds "
            f"{_LONGEST_HEADER / 1e6:.0f}. Train without its largest column of text, or with "
            "shorter labels."
        )


def _check_version(path: str | PathLike[str], metadata: dict[str, str]) -> None:
    version = metadata.get("version", "")
    if metadata.get("format") != "jaxkern" or not version.isdecimal():
        raise _foreign(path)
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has version {version} of the file format, and this jaxkern reads up to "
            f"{VERSION}. Upgrade jaxkern."
        )


def _foreign(path: str | PathLike[str]) -> ValueError:
    return ValueError(
        f"{path} is not a jaxkern model. Give a file from `jaxkern tune`, `jaxkern fit` or "
        "jaxkern.save."
    )


def _checksum(text: str, tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.name} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
