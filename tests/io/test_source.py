import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import pytest

from jaxkern.io.dataset import read_training
from jaxkern.io.readers import source

TABLE = b"x,label\n1.5,a\n2.5,b\n"


def zipped(data, names=("data.csv", "__MACOSX/._data.csv")):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, data)
    return file.getvalue()


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "ZIP": zipped}


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files(save, monkeypatch, suffix):
    pack, name = PACKERS[suffix], f"data.{suffix}"
    assert list(read_training(save(pack(TABLE), name)).X.x) == [1.5, 2.5]
    for damaged in (pack(TABLE)[:-25], TABLE):
        with pytest.raises(ValueError, match="cannot be unpacked"):
            read_training(save(damaged, name))
    monkeypatch.setattr(source, "MAX_BYTES", 1000)
    path = save(pack(TABLE * 1000), name)
    assert path.stat().st_size < 1000
    with pytest.raises(ValueError, match="over the limit"):
        read_training(path)


def test_a_large_file_is_refused_by_its_size(save):
    path = save(b"")
    with path.open("wb") as file:
        file.truncate(source.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="over the limit of 512 MiB"):
        read_training(path)


def test_the_limit_applies_to_the_arrays_of_an_npz(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 10_000)
    np.savez_compressed(tmp_path / "data.npz", X=np.zeros((2, 10_000)), y=[0, 1])
    with pytest.raises(ValueError, match="over the limit"):
        read_training(tmp_path / "data.npz")


def test_other_files(save, tmp_path):
    with pytest.raises(FileNotFoundError):
        read_training(tmp_path / "absent.csv")
    with pytest.raises(ValueError, match="holds 2 files"):
        read_training(save(zipped(TABLE, ["a.csv", "b.csv"]), "data.zip"))
    with pytest.raises(ValueError, match="cannot be read as a workbook"):
        read_training(save(zipped(b"", ["xl/workbook.xml"]), "data.xlsx"))
    with pytest.raises(ValueError, match="Unknown encoding"):
        read_training(save(TABLE), encoding="ansii")
