"""Tune a text classifier as one pipeline: which part of SciPy does a docstring come from?

Usage: python examples/text.py
"""

import importlib
import inspect

from sklearn import svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import jaxkern as jk

PARTS = "linalg", "optimize", "signal", "special", "stats"


def documents(parts):
    """The first paragraph about each function, and its part."""
    found = {}
    for part in parts:
        for name, function in inspect.getmembers(
            importlib.import_module(f"scipy.{part}"), callable
        ):
            paragraphs = (inspect.getdoc(function) or "").split("\n\n")
            # Some start with their signature.
            found[paragraphs[paragraphs[0].startswith(name + "(") and len(paragraphs) > 1]] = part
    return list(found), list(found.values())


def main(parts=PARTS):
    texts, new, y, new_y = train_test_split(*documents(parts), test_size=0.3, random_state=0)
    search = jk.GradientSearchCV(make_pipeline(TfidfVectorizer(), jk.SVC()), scoring="f1_macro")
    tuned = search.fit(texts, y).score(new, new_y)
    plain = search.scorer_(make_pipeline(TfidfVectorizer(), svm.SVC()).fit(texts, y), new, new_y)
    print(f"Mean F1 on {len(new)} new texts: {tuned:.3f} tuned, {plain:.3f} by default.")
    return tuned, plain


if __name__ == "__main__":
    main()
