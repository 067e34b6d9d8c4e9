"""Settings as text."""

import io
from collections.abc import Mapping

from ruamel.yaml import YAML


def as_yaml(values: Mapping[str, object]) -> str:
    """Return the values as block-style YAML, in their own order."""
    writer = YAML(typ="safe", pure=True)
    writer.default_flow_style = False
    writer.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    writer.dump(values, text)
    return text.getvalue()
