"""Upgrades of a source's stored schema, and of the stored state of a consumer's decoder."""

from collections.abc import Mapping
from typing import Any

_ROLE_KEYS = ("target", "id", "owner", "time", "weight")


def migrate_schema_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored schema with every key of the current format.

    A schema without the key "is_flat" predates date, free-text and vector features. Its model learned every
    string as a category, and each entry of a list as a separate feature.

    Parameters
    ----------
    state
        The "layout" entry of a checkpoint of any format. It is not modified.

    Returns
    -------
    dict
        The schema in the current format. It shares its values with `state`.

    Examples
    --------
    >>> upgraded = migrate_schema_state({"target": "y", "kinds": {"town": "text", "y": "text"}})
    >>> upgraded["is_flat"], upgraded["declared"]
    (True, {'town': 'category'})
    """
    upgraded: dict[str, Any] = {
        **dict.fromkeys(_ROLE_KEYS),
        "ignored": [],
        "kinds": {},
        "declared": {},
        "date_order": None,
        "missing": [],
        "reasons": {},
        "classes": [],
        "is_regression": False,
        "normalizes_codes": False,
        "model_features": {},
        "decimal": ".",
        "has_fixed_columns": False,
        **state,
    }
    if "is_flat" not in state:
        role_columns = {upgraded[key] for key in _ROLE_KEYS}
        upgraded["is_flat"] = True
        upgraded["declared"] = {
            name: "category"
            for name, column_type in upgraded["kinds"].items()
            if column_type == "text" and name not in role_columns
        }
    return upgraded


def migrate_decoder_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a decoder's stored state with every key of the current format.

    Parameters
    ----------
    state
        The "decoder" entry of a consumer's checkpoint of any format. It is not modified.

    Returns
    -------
    dict
        The state in the current format. "key_role" is None if the checkpoint predates tombstones.
    """
    return {"key_role": None, **state}
