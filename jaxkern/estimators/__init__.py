"""scikit-learn's interface: validation, labels, dtypes and many classes."""
