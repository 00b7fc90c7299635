"""Write the Wisconsin breast cancer data, which scikit-learn bundles, as a CSV file.

The data is by Wolberg, Street and Mangasarian (1995), from the UCI Machine Learning Repository.

Usage: python examples/demo_data.py [breast_cancer.csv]
"""

import sys
from pathlib import Path

from sklearn.datasets import load_breast_cancer


def main(path: str = "breast_cancer.csv") -> None:
    data = load_breast_cancer(as_frame=True)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    data.data.assign(diagnosis=data.target_names[data.target]).to_csv(path, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
