"""Run the code in docs/tutorial.md, and keep the pictures that it saves.

Usage: python examples/tutorial_images.py [docs/images]
"""

import contextlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

import matplotlib

DOCS = Path(__file__).resolve().parents[1] / "docs"


def main(folder: str | Path = DOCS / "images") -> None:
    matplotlib.use("agg")
    text = (DOCS / "tutorial.md").read_text("utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```$", text, re.M | re.S))
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(scratch):
            exec(code, {})
        for picture in Path(scratch).glob("*.png"):
            shutil.copyfile(picture, Path(folder) / f"tutorial_{picture.name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
