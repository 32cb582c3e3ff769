"""From Hydra's overrides to typed settings. Nothing outside this package uses Hydra."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
# An installed package holds its own copy; a checkout keeps it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
