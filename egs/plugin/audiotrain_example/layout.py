from collections.abc import Iterator

import audiotrain
from audiotrain.corpus.reading import Reading


class Playlist(audiotrain.Layout):
    """An extended M3U: each file follows a line such as `#EXTINF:187,Slow strings, rising`."""

    def manifests(self, folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name.lower().endswith(".m3u")]

    def read(self, path: str, reading: Reading) -> Iterator[audiotrain.Clip]:
        title = ""
        for line in reading.lines(path):
            if line.startswith("#EXTINF:"):
                title = line.partition(",")[2].strip()
            elif line.strip() and not line.startswith("#"):
                yield audiotrain.Clip(line.strip(), text=title)
                title = ""
