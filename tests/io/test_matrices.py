import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from jaxkern.io.dataset import read_like, read_training

LIBSVM = "+1 1:1 2:2 4:4\n-1 1:5 3:7 # a comment\n\n+1\n"
ROWS = [[1, 2, 0, 4], [5, 0, 7, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    "text",
    [
        LIBSVM,
        "\ufeff# made by hand\n" + LIBSVM.replace("\n", " \r\n"),
        LIBSVM.replace(" ", "\t"),
        LIBSVM.replace(":", ": "),
        LIBSVM.replace(" 1:", " qid:3 1:"),
    ],
)
def test_libsvm_text(save, text):
    data = read_training(save(text, "train"))
    assert data.X.tolist() == ROWS
    assert list(data.y) == ["+1", "-1", "+1"]


@pytest.mark.parametrize("zero_based", [False, True])
def test_a_test_file_without_the_first_and_last_feature_lines_up(tmp_path, zero_based):
    test = [[0, 2, 3, 0], [0, 0, 1, 0]]
    for name, X in [("train", ROWS), ("test", test)]:
        y = [1, 0, 1][: len(X)]
        dump_svmlight_file(np.array(X), y, str(tmp_path / name), zero_based=zero_based)
    data = read_training(tmp_path / "train")
    assert data.X.tolist() == ROWS
    assert read_like(tmp_path / "test", data.schema).X.tolist() == test


def test_later_libsvm_files(save):
    schema = read_training(save(LIBSVM)).schema
    data = read_like(save("1 2:1 9:1\n-1.0 4:2\n"), schema, labelled=True)
    assert data.X.tolist() == [[0, 1, 0, 0], [0, 0, 0, 2]]
    assert list(data.y) == ["+1", "-1"]
    assert "index 9" in data.notes[0]
    assert read_like(save("-1\n"), schema).X.tolist() == [[0, 0, 0, 0]]
    assert read_like(save("2:1 3:1\n"), schema).X.tolist() == [[0, 1, 1, 0]]
    assert read_like(save("1,2,3,4\n"), schema).X.tolist() == [[1, 2, 3, 4]]
    with pytest.raises(ValueError, match="no labels"):
        read_like(save("2:1 3:1\n"), schema, labelled=True)
    with pytest.raises(ValueError, match="give 4 columns"):
        read_like(save("1,1,2,3,4\n"), schema)


def test_wide_data_stays_sparse(save):
    data = read_training(save("a 1:1 900000:2\nb 5:1\n"))
    later = read_like(save("a 5:3\n"), data.schema)
    assert sparse.issparse(data.X)
    assert (later.X.shape, later.X[0, 4]) == ((1, 900_000), 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 3:1 2:1", "Line 5 is not LIBSVM text"),
        ("1 1:one", "Line 5 is not LIBSVM text"),
        ("1 1:1 2", "Line 5 is not LIBSVM text"),
        ("1 99999999999999:1", "Line 5 is not LIBSVM text"),
        ("1 6000000:1", "Line 5 .* limit of 5,000,000"),
        ("1 1:nan", "Line 5 .* not finite"),
        ("1,2 1:1", "Line 5 .* several labels"),
    ],
)
def test_libsvm_errors_name_the_line(save, line, message):
    with pytest.raises(ValueError, match=message):
        read_training(save(f"{LIBSVM}{line}\n1 1:1\n"))


def test_times_of_day_do_not_make_a_table_libsvm(save):
    text = "2024-01-01 10:30\t1.5\ta\n2024-01-02 11:30\t2.5\tb\n"
    assert read_training(save(text)).schema.format == "table"


def test_npz(tmp_path):
    path = tmp_path / "data.npz"
    np.savez_compressed(path, x=np.uint8(ROWS), y=[b"007", b"NA", b"007"], price=[0.5, 1.5, 2.1])
    data = read_training(path)
    assert (data.X.tolist(), data.X.dtype, list(data.y)) == (ROWS, float, ["007", "NA", "007"])
    priced = read_training(path, target="Price")
    assert list(read_like(path, priced.schema, labelled=True).y) == [0.5, 1.5, 2.1]
    np.savez(path, X=ROWS)
    assert read_like(path, data.schema).X.tolist() == ROWS
    np.savez(path, X=np.ones((2, 3)))
    with pytest.raises(ValueError, match="3 columns, but training had 4"):
        read_like(path, data.schema)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": ROWS}, "no array 'X', only 'data'"),
        ({"X": ROWS}, "no array 'y'"),
        ({"X": [1, 2], "y": [0, 1]}, r"shape \(2,\)"),
        ({"X": ROWS, "y": [0, 1]}, "X has 3 rows"),
        ({"X": [[1.0], [np.inf]], "y": [0, 1]}, r"X\[1, 0\] is infinite"),
        ({"X": ROWS, "y": np.array([{}, {}, {}])}, "Python objects, which are never loaded"),
    ],
)
def test_npz_errors(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        read_training(tmp_path / "data.npz")


def test_truncated_npz(tmp_path, save):
    np.savez(tmp_path / "data.npz", X=ROWS, y=[0, 1, 0])
    with pytest.raises(ValueError, match="damaged"):
        read_training(save((tmp_path / "data.npz").read_bytes()[:200], "cut.npz"))
