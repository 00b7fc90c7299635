"""The Python code in the README and in docs/ runs, and the reference is complete.

A page's ```python blocks run in order, in one namespace, in an empty folder. A block that starts
with >>> is a doctest. One right below the line `<!-- not run: REASON -->` is only compiled.
"""

import doctest
import re
import sys
import textwrap
import types
from pathlib import Path

import jax
import pytest

import jaxkern as jk

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^(?: *<!-- (not run): .+ -->\n+)?( *)```python\n((?:.*\n)*?)\2```$", re.M)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("MPLBACKEND", "agg")
    # Dataclasses look their module up.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    text = page.read_text("utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    # As in a new user's process.
    with jax.enable_x64(False):
        for block in blocks:
            source, line = textwrap.dedent(block[3]), text.count("\n", 0, block.start(3))
            if source.startswith(">>>"):
                test = doctest.DocTestParser().get_doctest(source, {}, page.name, str(page), line)
                test.globs = vars(module)
                runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
                assert not runner.run(test, clear_globs=False).failed
                continue
            # The blank lines make a traceback point at the page's own line.
            code = compile("\n" * line + source, page, "exec")
            # optax's own arithmetic mixes dtypes.
            promotion = "standard" if "import optax" in source else "strict"
            if not block[1]:
                with jax.numpy_dtype_promotion(promotion):
                    exec(code, vars(module))


def test_every_public_name_is_in_the_reference_once():
    text = "\n".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
    public = [name for name in jk.__all__ if name != "plot"]
    public += [f"plot.{name}" for name in jk.plot.__all__]
    assert sorted(re.findall(r"^::: jaxkern\.(\S+)$", text, re.M)) == sorted(public)
