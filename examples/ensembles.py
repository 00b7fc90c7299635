"""Three ways to combine kernels: let their SVMs vote, stack them, or learn the kernels' sum.

Run it with `python examples/ensembles.py`. It uses scikit-learn's breast cancer data.
"""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import jaxkern as jk


def main(train_size=250):
    X, y = load_breast_cancer(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, train_size=train_size, stratify=y, random_state=0)
    scaler = StandardScaler().fit(X)
    X, X_test = scaler.transform(X), scaler.transform(X_test)

    kernels = {"gaussian": jk.Gaussian(), "linear": jk.Linear()}
    members = [(name, jk.SVC(kernel=kernel, probability=True)) for name, kernel in kernels.items()]
    models = {
        **dict(members),
        "vote": VotingClassifier(members, voting="soft"),
        "stack": StackingClassifier(members, stack_method="decision_function"),
        "learned sum": jk.GradientSearchCV(jk.SVC(kernel=sum(kernels.values()))),
    }
    scores = {name: model.fit(X, y).score(X_test, y_test) for name, model in models.items()}
    for name, score in scores.items():
        print(f"{name:12} test accuracy {score:.3f}")

    # The sum is one model, so each kernel's part in its decisions can be read off.
    terms, values, _ = jk.contributions(models["learned sum"], X_test)
    for term, size in zip(terms, np.std(values, axis=0), strict=True):
        print(f"moves the decision value by {size:.2f}: {term}")
    return scores


if __name__ == "__main__":
    main()
