"""Users' YAML files, read like any other text file of theirs. Hydra alone takes only UTF-8, and names no file."""

import re
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from audiotrain.corpus.textfiles import read_text_noting_guess
from audiotrain.utils.errors import UserError, first_line

SCHEME = "audiotrain"
LINES_BEFORE_KEYS = re.compile(r"([ \t]*(#.*|---.*|%.*)?\n)*")
PACKAGE_LINE = re.compile(r"^[ \t]*#[ \t]*@package:?[ \t]+(\S+)", re.MULTILINE)


class UsersConfigSource(FileConfigSource):
    """A folder of configs. Hydra looks for `# @package` on the first line only, where `---` or a comment may be."""

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_text_noting_guess(path)
        header = {"package": _package_of(text)}
        return ConfigResult(self.provider, f"file://{self.path}", parse_config(path, text), header)


def parse_config(path: Path, text: str) -> DictConfig | ListConfig:
    """OmegaConf reads 3e-4 as a number, where YAML reads text."""
    try:
        content = yaml.compose(text, yaml.BaseLoader)
        if isinstance(content, yaml.ScalarNode) and content.value:
            raise UserError(f"{path} holds no keys. Write each as `key: value`, with a space after the colon.")
        return OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path} is not valid YAML at line {line}: {error.problem}. Correct that line.") from error
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as a config: {first_line(error)}. Correct that value.") from error


def _package_of(text: str) -> str | None:
    head = LINES_BEFORE_KEYS.match(text + "\n")
    line = PACKAGE_LINE.search(head[0]) if head else None
    return line[1] if line else None
