"""The `Metric` interface for plug-ins, and an evaluation's results as data and as a table."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from audiotrain.checkpoints.history import ROWS, judged_row
from audiotrain.utils import registry
from audiotrain.utils.console import count
from audiotrain.utils.errors import UserError, listing, printable

TITLE_WIDTH = 26
CELL_WIDTH = 18


class Measure(NamedTuple):
    title: str
    number_format: str = ".4g"


CODEC_MEASURES = {
    "bit_rate": Measure("bit rate (bit/s)", ",.0f"),
    "codebook_use": Measure("codebook use", ".0%"),
    "si_snr": Measure("SI-SNR (dB)", ".1f"),
    "stft_distance": Measure("STFT distance", ".3f"),
    "onset_correlation": Measure("onset correlation", ".3f"),
    "chroma_correlation": Measure("chroma correlation", ".3f"),
}
# The built-in measures, in the order shown. Any other name is a plug-in's kind.
MEASURES = CODEC_MEASURES | {
    "wer": Measure("word errors (WER)", ".1%"),
    "cer": Measure("character errors (CER)", ".1%"),
    "mos": Measure("predicted MOS", ".2f"),
    "speaker_similarity": Measure("speaker similarity", ".3f"),
    "perplexity": Measure("perplexity", ".1f"),
    "fad": Measure("Fréchet audio distance", ".3g"),
    "text_similarity": Measure("text-audio similarity", ".3f"),
    "key": Measure("in the caption's key", ".0%"),
    "tempo": Measure("at the caption's tempo", ".0%"),
    "beat": Measure("on the given beat", ".0%"),
    "pulse": Measure("pulse at that beat", ".2f"),
    "melody": Measure("on the given tune's note", ".0%"),
    "other_melody": Measure("on another tune's note", ".0%"),
    "copied": Measure("copied from training", ".1%"),
    "most_copied": Measure("copied, in the worst clip", ".1%"),
}
# A phrase for each key of the results that describes how they were measured.
METHOD_PHRASES = {
    "seconds": " of up to {seconds:g} s",
    "stereo": ", with codebooks left and right in turn",
    "asr": ", transcribed by {asr}",
    "scorer": "; scored by {scorer}, against {reference_clips} from training",
}


class Evaluation(dict[str, Any]):
    """What `audiotrain.evaluate` returns: a dictionary that JSON can hold, and that prints as a table.

    "real", "codec" and "model" each map the measures' names to their values: for held-out audio, for its round trip
    through the codec, and for the model. A codec's evaluation has no "model". The other keys say what was measured,
    and how.
    """

    def __str__(self) -> str:
        rows = table(self)
        width = max(TITLE_WIDTH, *(len(row[0]) for row in rows))
        lines = [heading(self)]
        lines += [title.ljust(width) + "".join(cell.rjust(CELL_WIDTH) for cell in cells) for title, *cells in rows]
        lines += [f"Not measured. {reason}" for reason in self.get("not_measured", [])]
        return "\n".join(map(printable, lines))


def table(results: dict[str, Any]) -> list[list[str]]:
    """The results as rows of text: a header, and then each measure's title and its value in each row that has any."""
    titles = ROWS | {"model": "model, text file"} if "text_file" in results else ROWS
    rows = [row for row in ROWS if results.get(row)]
    lines = [["", *(titles[row] for row in rows)]]
    judged = results[judged_row(results)]
    for name, (title, number_format) in measures_among(judged).items():
        values = [results[row].get(name) for row in rows]
        if isinstance(judged[name], list):
            for codebook, scores in enumerate(zip(*values, strict=True), 1):
                lines.append([f"{title}, codebook {codebook}", *(format(score, number_format) for score in scores)])
        else:
            lines.append([title, *("-" if value is None else format(value, number_format) for value in values)])
    return lines


def measures_among(names: Collection[str]) -> dict[str, Measure]:
    """Each name's title and format, in the order shown: the built-in measures, and then the plug-ins."""
    built_in = {name: measure for name, measure in MEASURES.items() if name in names}
    return built_in | {name: Measure(name) for name in names if name not in MEASURES}


def heading(results: dict[str, Any]) -> str:
    """The `method`, after the step and the weights if those are a run's."""
    weights = f"Step {results['step']:,}, {results['weights']} weights: " if results.get("step") else ""
    return weights + method(results)


def method(results: dict[str, Any]) -> str:
    """What was measured and by which model, such as "32 validation clips, transcribed by openai/whisper-base"."""
    unit = "excerpt" if "seconds" in results else "clip"
    words = count(results["clips"], f"{results['split']} {unit}")
    words += "".join(phrase.format_map(results) for fact, phrase in METHOD_PHRASES.items() if fact in results)
    if "fitted_clips" in results:
        words += f"; the codec was fitted on other audio, in {count(results['fitted_clips'], 'clip')}"
    if "text_file" in results:
        text_file = results["text_file"]
        lines = f"{count(text_file['lines'], 'line')} of {text_file['name']} (digest {text_file['digest']})"
        words += f"; the model says {lines}, and not those clips' texts"
    return words


# A plug-in may take one of these names, and then replaces the built-in measure.
REPLACEABLE = ("mos", "speaker_similarity", "beat", "pulse", "melody", "other_melody", *CODEC_MEASURES)


class Metric(ABC):
    """One number for a set of clips, which an evaluation shows beside its built-in measures.

    Register a subclass with `@audiotrain.register("metric", KIND)`, or declare it in the entry point group
    `audiotrain.metric`. It is made with no arguments, and then called three times: on real held-out audio, on that
    audio's round trip through the codec, and on what the model makes of the same texts. An evaluation of a codec makes
    the first two calls. The results are stored under KIND, and can be read where the plug-in is not installed.

        @audiotrain.register("metric", "peak")
        class Peak(audiotrain.Metric):
            def __call__(self, sounds, texts, sample_rate):
                return max(abs(sound).max() for sound in sounds)
    """

    kind: ClassVar[str]  # Set by `audiotrain.register`.
    tasks: ClassVar[Sequence[str]] = ("music", "speech")  # The kinds of model that the metric applies to.

    @abstractmethod
    def __call__(self, sounds: list[np.ndarray], texts: list[str], sample_rate: int) -> float:
        """A finite number for all the clips together.

        `sounds` are mono float32 samples, of lengths that may differ. `texts` has the caption or the transcript of
        each, which is "" for a clip that has none.
        """


def metrics_for(task: str, kinds: Sequence[str] | None) -> list[Metric]:
    """The metrics that `kinds` names or, for None, every installed one that suits the task."""
    names = registry.kinds("metric") if kinds is None else dict.fromkeys(kinds)
    metrics = []
    for kind in names:
        metric_class = registry.lookup("metric", kind)
        tasks = [metric_class.tasks] if isinstance(metric_class.tasks, str) else metric_class.tasks
        if task in tasks:
            _check_kind(kind)
            metrics.append(metric_class())
        elif kinds is not None:
            raise UserError(f"The metric {kind} judges {listing(tasks)}, and this is a {task} model. Leave it out.")
    return metrics


def plug_in_scores(
    metrics: Sequence[Metric], sounds: Mapping[str, Sequence[np.ndarray]], texts: Sequence[str], sample_rate: int
) -> dict[str, dict[str, float]]:
    """For each row of `sounds`, every metric's score under its kind."""
    scores: dict[str, dict[str, float]] = {row: {} for row in sounds}
    for metric in metrics:
        kind = registry.kind_of("metric", type(metric))
        _check_kind(kind)
        for row, clips in sounds.items():
            copies = [clip.copy() for clip in clips]  # So that a metric cannot alter the next metric's input.
            result = metric(copies, list(texts), sample_rate)
            is_scalar = hasattr(result, "__float__") and getattr(result, "ndim", 0) == 0 and not isinstance(result, str)
            if not (is_scalar and math.isfinite(result)):
                advice = "Make its __call__ return one finite number."
                raise UserError(f"The metric {kind} gave {result!r:.60} for the {row} audio. {advice}")
            scores[row][kind] = float(result)
    return scores


def _check_kind(kind: str) -> None:
    is_built_in = kind in MEASURES or re.fullmatch(r"perplexity_\d+", kind)  # Logs number the codebooks' perplexities.
    if is_built_in and kind not in REPLACEABLE:
        raise UserError(f"The metric {kind} has the name of a built-in measure. Register it under another name.")
