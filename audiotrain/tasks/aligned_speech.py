"""Speech with its alignment given: crops of any part of a clip, with the phones of each frame."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from audiotrain.corpus.audit import Limits
from audiotrain.corpus.clip import Clip, Problem
from audiotrain.corpus.clip_table import Corpus
from audiotrain.tasks.speech import Speech, language_for
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError, listing

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from audiotrain.codec.base import Codec
    from audiotrain.config.settings import Settings
    from audiotrain.data.batches import Batch, BatchSource
    from audiotrain.models.voice import TTSModel
    from audiotrain.nn.conditioners.conditioner import Conditioner
    from audiotrain.nn.conditioners.prompts import Prompt
    from audiotrain.nn.config import TransformerConfig

FEWEST_MINUTES = 10
LONGEST_SECONDS = 600  # The aligner's memory grows with the square of a clip's length.
VOICE_PACKAGES = ("numba", "parselmouth")
FEEDBACK_PASSES = 3  # Each reads the frames that the last pass predicted, at far less cost than generating them.
MISFIT = "words do not fit the audio"


class AlignedSpeech(Speech["TTSModel"]):
    name = "voice"
    solvers = "solver=tts/voice"
    whole_clips = False
    labels_its_data = True
    longest_example = 8.0

    def check_installed(self, settings: Settings) -> None:
        missing = [name for name in VOICE_PACKAGES if not find_spec(name)]
        if settings.speech.phonemes and not find_spec("phonemizer"):
            missing.append("phonemizer")
        if missing:
            raise UserError(f'tts/voice needs {listing(missing)}. In a clone, run: pip install -e ".[voice]"')

    def limits(self, settings: Settings) -> Limits:
        source = settings.datasource
        return Limits(source.min_duration, source.max_duration or LONGEST_SECONDS, source.max_dropped, transcripts=True)

    def review(self, settings: Settings, corpus: Corpus, old_run: bool = False) -> Corpus:
        """Leave out the clips whose words the aligner cannot find in their audio.

        An `old_run` has no stored clip list, so its clips are found by the rules that it was started with.
        """
        from audiotrain.labelling.alignments import align_corpus
        from audiotrain.text.phonemes import PUNCTUATION_RULES, RULES
        from audiotrain.text.phones import phone_symbols

        corpus = replace(corpus, clips=list(corpus.clips), problems=list(corpus.problems))  # All are aligned at once.
        # A test set is left whole, or a model would be judged only on what its aligner likes.
        clips = [clip for clip in corpus.clips if clip.split != "test"]
        if not clips:
            return corpus
        notes = [*corpus.notes, *([] if old_run else self.review_language(settings, clips))]
        symbols = self.symbols(settings, clips, PUNCTUATION_RULES if old_run else RULES)
        scripts = dict(zip(map(id, clips), symbols, strict=True))
        misfits = {
            key: "the transcript has nothing to say" for key, script in scripts.items() if not phone_symbols(script)
        }
        if not old_run and not settings.init_from and self.reads_phonemes(settings, clips):
            misfits |= _unreadable(settings, clips)
        spoken = [clip for clip in clips if id(clip) not in misfits]
        cache = cache_folder(settings.cache.path)
        alignments = align_corpus(spoken, [scripts[id(clip)] for clip in spoken], cache, by_speaker=not old_run)
        for clip, alignment in zip(spoken, alignments, strict=True):
            if alignment.misfit:
                misfits[id(clip)] = alignment.misfit

        kept = [clip for clip in corpus.clips if id(clip) not in misfits]
        problems = [_problem(clip, misfits[id(clip)]) for clip in clips if id(clip) in misfits]
        if not settings.init_from and sum(clip.duration for clip in clips) < FEWEST_MINUTES * 60:
            notes.append(f"under {FEWEST_MINUTES} minutes seldom make a clear voice. Aim for 30, or use init_from")
        if settings.speech.phonemes and not self.reads_phonemes(settings, clips):
            notes.append(f"eSpeak has no phonemes for {language_for(settings, clips)}, so the voice reads letters")
        return replace(corpus, clips=kept, notes=notes, reviewed=spoken).with_problems(problems)

    def reads_phonemes(self, settings: Settings, clips: Sequence[Clip]) -> bool:
        from audiotrain.text.phonemes import has_phonemes

        return settings.speech.phonemes and has_phonemes(language_for(settings, clips))

    def new_model(
        self,
        settings: Settings,
        codec: Codec,
        conditioner: Conditioner,
        size: TransformerConfig,
        clips: Sequence[Clip],
        texts: Iterable[str],
    ) -> TTSModel:
        from audiotrain.models.aligned_voice import AlignedTTSModel
        from audiotrain.nn.code_lm import CodeLanguageModel
        from audiotrain.nn.conditioners.aligned import AlignedConditioner
        from audiotrain.nn.conditioners.phones import PhoneEncoder
        from audiotrain.nn.decoding import Sampling

        vectors = codec.code_vectors()
        if vectors is None:
            raise UserError(f"tts/voice needs a codec's code_vectors(), and {codec.kind} has none. Use codec=vocoder.")
        delays = [0] * codec.codebooks if codec.independent_codebooks else None
        lm = CodeLanguageModel(
            size, codec.codebooks, codec.codebook_size, False, vectors.shape[2], settings.speech.input_noise, delays
        )
        lm.start_from_codes(vectors)
        assert isinstance(conditioner.text, PhoneEncoder)
        aligned = AlignedConditioner(size.dim, conditioner.text, conditioner.labels)
        return AlignedTTSModel(codec, aligned, lm, 1, Sampling(), self.speech_profile(settings, clips, texts))

    def adapt_to_text(self, settings: Settings, model: TTSModel, clips: Sequence[Clip]) -> list[str]:
        from audiotrain.nn.code_lm import CodeLanguageModel

        assert isinstance(model.lm, CodeLanguageModel)
        model.lm.input_noise = settings.speech.input_noise
        return super().adapt_to_text(settings, model, clips)

    def batch_source(self, settings: Settings, model: TTSModel, corpus: Corpus, source: BatchSource) -> BatchSource:
        import numpy as np

        from audiotrain.data.aligned import AlignedSource
        from audiotrain.labelling.alignments import align_corpus
        from audiotrain.text.phones import PhoneTokenizer

        # The review's alignments are in the cache, unless a base model reads other symbols than it was given.
        cache = cache_folder(settings.cache.path)
        clips = corpus.reviewed or [clip for clip in corpus.clips if clip.split != "test"]
        scripts = model.symbols([clip.text for clip in clips], cache)
        by_clip = dict(zip(map(id, clips), align_corpus(clips, scripts, cache), strict=True))
        alignments = [by_clip[id(clip)] for clip in source.clips]
        tokenizer = source.encode_prompts.tokenizer
        assert isinstance(tokenizer, PhoneTokenizer)
        phone_ids = [np.array(tokenizer.encode_phones(alignment.phones)) for alignment in alignments]
        return AlignedSource(**vars(source), alignments=alignments, phone_ids=phone_ids)

    def losses(self, model: TTSModel, batch: Batch) -> dict[str, Tensor]:
        from audiotrain.nn.conditioners.aligned import prosody_losses

        assert batch.prosody is not None
        context, predicted = model.conditioner(batch.conditions, batch.prosody, batch.tokens.shape[2])
        lengths = (batch.tokens[: context.rows, 0] != model.lm.padding_token).sum(1)
        duration, pitch = prosody_losses(predicted, batch.prosody, lengths)
        # The sums are later divided by the tokens, of which a frame has one in each codebook.
        codebooks = model.lm.codebooks
        return {
            "ce": model.lm.loss(batch.tokens, context),
            "duration": codebooks * duration,
            "pitch": codebooks * pitch,
        }

    def validation_error(self, model: TTSModel, batch: Batch) -> Tensor:
        """The squared error of the frames that the model predicts from its own frames, summed like the losses.

        On minutes of audio the cross-entropy rises early, because the model grows overconfident while its likeliest
        tokens still improve. This error follows the WER and the MOS.
        """
        import torch

        from audiotrain.codec.vocoder import Vocoder

        lm, codec = model.lm, model.codec
        context, _ = model.conditioner(batch.conditions, batch.prosody, batch.tokens.shape[2])
        predicted = batch.tokens
        for _ in range(FEEDBACK_PASSES):
            predicted = lm.teacher_forced_logits(predicted, context).argmax(-1)
        is_real = batch.tokens[:, 0] != lm.padding_token
        if not is_real.any():
            return torch.zeros(())

        def spectra(tokens: Tensor) -> Tensor:
            frames = tokens.transpose(0, 1)[:, is_real]
            if isinstance(codec, Vocoder):
                return codec.features(frames).envelope
            vectors = codec.code_vectors()
            assert vectors is not None
            return torch.stack([codebook[row] for codebook, row in zip(vectors, frames, strict=True)]).sum(0)

        mean_error = (spectra(predicted) - spectra(batch.tokens)).float().square().mean()
        return mean_error * int(is_real.sum()) * lm.codebooks

    def sample_pictures(self, model: TTSModel, prompt: Prompt, tokens: Tensor) -> dict[str, np.ndarray]:
        return {}  # It has no attention to show.


def _unreadable(settings: Settings, clips: Sequence[Clip]) -> dict[int, str]:
    """The cause for each clip, by its id, whose transcript has words that eSpeak cannot read."""
    from audiotrain.text.lexicon import read_lexicon
    from audiotrain.text.transcripts import words_without_phonemes

    texts = [clip.text for clip in clips]
    by_clip = words_without_phonemes(texts, language_for(settings, clips), read_lexicon(settings.speech.lexicon))
    return {id(clip): f"eSpeak cannot read {words[0]!r}" for clip, words in zip(clips, by_clip, strict=True) if words}


def _problem(clip: Clip, misfit: str) -> Problem:
    place = f"at {clip.start:.1f} s, " if clip.is_segment else ""
    return Problem(clip.path, MISFIT, f"{place}{misfit}. Listen to it, and correct its transcript or speech.lexicon")
