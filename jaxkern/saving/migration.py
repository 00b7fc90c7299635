"""The model in an earlier release's file, rewritten as this release would have saved it."""

from collections.abc import Iterable
from typing import Any

from jaxkern.tables.categories import shortened

# The attributes that version 1 lacked, with the values that leave its predictions as they were.
_KNOWN_ROWS = {"known_keys_": None, "known_offsets_": None}
_NO_FLOOR = {"type": "float", "text": "-inf"}
_ADDED: dict[str, dict[str, Any]] = {
    "KernelLogistic": dict.fromkeys(["C_", "has_intercept_", "weights_"]),
    "AutoClassifier": _KNOWN_ROWS,
    "AutoRegressor": _KNOWN_ROWS | {"correction_": None, "least_": _NO_FLOOR, "left_out_": None},
}


def migrated(node: Any) -> Any:
    """A document's `model`, or any part of it, in the present layout."""
    if isinstance(node, list):
        return [migrated(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "preprocessor":
        return _preprocessor(node)
    if node.get("class") == "TableEncoder" and "named_" in node.get("fitted", {}):
        return node | {"fitted": _encoder(node["fitted"])}
    node = {key: migrated(value) for key, value in node.items()}
    if node.get("type") == "estimator" and "fitted" in node:
        node["fitted"] = _ADDED.get(node["class"], {}) | node["fitted"]
        if node["class"] in ("AutoClassifier", "AutoRegressor") and "dual_coef_" in node["fitted"]:
            # In version 1 an automatic model was a single expansion.
            member = [
                ("kernel", node["fitted"]["kernel_"]),
                ("coef", node["fitted"].pop("dual_coef_")),
            ]
            node["fitted"]["members_"] = [_as_dict(member)]
        if node["class"] == "KernelRidge" and "X_fit_" in node["fitted"]:
            node["fitted"] = (
                dict.fromkeys(["noise_variance_", "alpha_", "weights_"]) | node["fitted"]
            )
    return node


def _preprocessor(node: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had a type of its own for a `Preprocessor`."""
    state = node.get("state", node)
    found = {"type": "estimator", "class": "Preprocessor", "arguments": {"scale": state["scale"]}}
    if "state" not in node:
        return found
    fitted = _columns(state["columns"], state["categories"].items()) | {
        "n_features_in_": state["width"],
        "dates_": _as_dict(state.get("dates", {}).items()),
        "decimal_": state.get("decimal", "."),
        "from_file_": state.get("from_file", False),
        "sparse_": state["sparse"],
    }
    return found | {"fitted": fitted | {f"{name}_": a for name, a in node["arrays"].items()}}


def _encoder(fitted: dict[str, Any]) -> dict[str, Any]:
    """In version 1 a `TableEncoder` gave no ranks and no parts of dates, and was always dense."""
    kept = {name: value for name, value in fitted.items() if name not in ("columns_", "named_")}
    names = fitted["columns_"] if fitted["named_"] else None
    added = {"date_parts_": [], "free_text_": [], "fit_notes_": [], "sparse_": False}
    return kept | _columns(names, fitted["categories_"]["items"]) | added


def _columns(
    names: list[str] | None, categories: Iterable[tuple[str, list[str]]]
) -> dict[str, Any]:
    """Version 1 read every column, and kept long categories whole."""
    return {
        "names_": names,
        "categories_": _as_dict((name, list(map(shortened, texts))) for name, texts in categories),
        "ordered_": [],
        "marks_": _as_dict([]),
        "ignored_": [],
    }


def _as_dict(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {"type": "dict", "items": list(map(list, pairs))}
