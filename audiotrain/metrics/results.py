"""An evaluation's results, and how people read them."""

from typing import Any, NamedTuple

from audiotrain.checkpoints.scores import ROWS
from audiotrain.utils.console import count
from audiotrain.utils.escaping import printable

TITLE_WIDTH = 26
CELL_WIDTH = 18


class Measure(NamedTuple):
    title: str
    number_format: str = ".4g"


# The built-in measures, in the order shown. Any other is a plug-in's, and is shown under its kind.
MEASURES = {
    "wer": Measure("word errors (WER)", ".1%"),
    "cer": Measure("character errors (CER)", ".1%"),
    "mos": Measure("predicted MOS", ".2f"),
    "speaker_similarity": Measure("speaker similarity", ".3f"),
    "perplexity": Measure("perplexity", ".1f"),
    "fad": Measure("Fréchet audio distance", ".3g"),
    "text_similarity": Measure("text-audio similarity", ".3f"),
    "key": Measure("in the caption's key", ".0%"),
    "tempo": Measure("at the caption's tempo", ".0%"),
    "melody": Measure("on the given tune's note", ".0%"),
    "other_melody": Measure("on another tune's note", ".0%"),
    "copied": Measure("copied from training", ".1%"),
    "most_copied": Measure("copied, in the worst clip", ".1%"),
}
# How to say each fact that results may hold about the way they were made.
METHOD_PHRASES = {
    "seconds": " of up to {seconds:g} s",
    "stereo": ", with codebooks left and right in turn",
    "asr": ", heard by {asr}",
    "scorer": "; scored by {scorer}, against {reference_clips} from training",
}


class Evaluation(dict[str, Any]):
    """What `audiotrain.evaluate` returns: a dictionary that is fit for JSON, and prints as a table.

    "real", "codec" and "model" each map the measures' names to their values: for held-out audio, for its round trip
    through the codec, and for the model. The other keys say what was measured, and how.
    """

    def __str__(self) -> str:
        heading = method(self)
        if self.get("step"):
            heading = f"Step {self['step']:,}, {self['weights']} weights: {heading}"
        rows = table(self)
        width = max(TITLE_WIDTH, *(len(row[0]) for row in rows))

        lines = [heading]
        for title, *cells in rows:
            lines.append(title.ljust(width) + "".join(cell.rjust(CELL_WIDTH) for cell in cells))
        for reason in self.get("not_measured", []):
            lines.append(f"Not measured. {reason}")
        return "\n".join(map(printable, lines))


def table(results: dict[str, Any]) -> list[list[str]]:
    """A header, and then each measure's title and its three values, as text."""
    titles = ROWS | {"model": "model, text file"} if "text_file" in results else ROWS
    lines = [["", *titles.values()]]
    built_in = [name for name in MEASURES if name in results["model"]]
    plugged_in = [name for name in results["model"] if name not in MEASURES]
    for name in built_in + plugged_in:
        title, number_format = MEASURES.get(name, Measure(name))
        values = [results[row][name] for row in ROWS]
        if isinstance(results["model"][name], list):
            for codebook, scores in enumerate(zip(*values, strict=True), 1):
                lines.append([f"{title}, codebook {codebook}", *(format(score, number_format) for score in scores)])
        else:
            lines.append([title, *(format(value, number_format) for value in values)])
    return lines


def method(results: dict[str, Any]) -> str:
    """What was measured and by which judge, such as "32 validation clips, heard by openai/whisper-base"."""
    unit = "excerpt" if "seconds" in results else "clip"
    words = count(results["clips"], f"{results['split']} {unit}")
    for fact, phrase in METHOD_PHRASES.items():
        if fact in results:
            words += phrase.format_map(results)
    if "text_file" in results:
        text_file = results["text_file"]
        lines = f"{count(text_file['lines'], 'line')} of {text_file['name']} (digest {text_file['digest']})"
        words += f"; the model says {lines}, and not those clips' texts"
    return words
