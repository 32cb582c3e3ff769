"""What a command or a call asks for, which a resumed run may have to compose again."""

from collections.abc import Mapping, Sequence
from typing import Any

from audiotrain.config import defaults
from audiotrain.config.compose import compose_settings
from audiotrain.config.overrides import as_overrides
from audiotrain.config.settings import Settings
from audiotrain.utils.files import StrPath


class Request:
    """Overrides and config files. Making one checks them, which needs no torch, so a typo is told at once."""

    def __init__(
        self, overrides: Sequence[str], config_dir: StrPath | None = None, config_name: str | None = None
    ) -> None:
        self.overrides = overrides
        self.config_dir = config_dir
        self.config_name = config_name
        self.settings = compose_settings(overrides, config_dir, config_name)

    def changed(self, values: Mapping[str, Any]) -> "Request":
        """The same with these keys set last."""
        return Request([*self.overrides, *as_overrides(overrides=values)], self.config_dir, self.config_name)

    def settings_under(self, stored: defaults.Defaults, values: Mapping[str, Any] | None = None) -> Settings:
        """The settings with a run's own defaults in place of today's, and with `values` set last."""
        if not values and not defaults.differ(stored):
            return self.settings
        overrides = [*self.overrides, *as_overrides(overrides=values)]
        settings = compose_settings(overrides, self.config_dir, self.config_name, stored)
        if settings.run_dir == self.settings.run_dir:
            return settings
        # The folder's name was made from the overrides, and only the typed ones may count.
        overrides += as_overrides(overrides={"run_dir": self.settings.run_dir})
        return compose_settings([*overrides, "hydra.run.dir=''"], self.config_dir, self.config_name, stored)
