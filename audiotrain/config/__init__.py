"""From Hydra's overrides to typed settings. Nothing outside this package uses Hydra.

Start at `compose.Composition`. Each key has its default and its meaning in conf/, and its type in `settings`.
"""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
# An installed package holds its own copy of conf/. A checkout keeps it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
