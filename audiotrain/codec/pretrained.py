"""The pretrained neural codecs: EnCodec, DAC and Mimi."""

import copy
import math
import os
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from audiotrain.codec.base import Codec, TrainableCodec
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.hub import AUDIOCRAFT_DACS, import_without, load_pretrained, transformers_quieted
from audiotrain.utils.importing import collecting

CPU_BATCH_SAMPLES = 500_000
CPU_PIECE_SAMPLES = 96_000  # The widest layer of EnCodec 32 kHz then takes 25 MB.
OR_SPECTRAL = "or use codec=spectral, which needs no download."
ADVICE = "Set compression_model_checkpoint=FOLDER to a saved copy of {}, " + OR_SPECTRAL
PACKAGE_ADVICE = "Set compression_model_checkpoint=FILE to a copy of encodec_24khz-d7cc33bc.th, " + OR_SPECTRAL


class PretrainedCodec(Codec):
    """A codec whose subclass defines `from_pretrained`."""

    @classmethod
    def create(cls, **options: Any) -> Self:
        return cls.from_pretrained(**options)  # type: ignore[attr-defined]


class TransformersCodec(PretrainedCodec):
    """A codec that wraps a model of the transformers library."""

    model_name: ClassVar[str]  # The prefix of transformers' classes: "Dac" for DacConfig and DacModel.
    # The config keys that pass from a stored model to transformers. Its other keys could make it fetch code.
    architecture: ClassVar[tuple[str, ...]]
    decoder_weights: tuple[str, ...] = ("model.decoder.",)

    def __init__(self, model: Any, architecture: Mapping[str, Any]) -> None:
        """Wrap a loaded model or, if `model` is None, build an untrained model from `architecture`."""
        super().__init__()
        if model is None:
            import transformers

            with transformers_quieted():
                config_class = getattr(transformers, f"{self.model_name}Config")
                config = config_class(**{key: architecture[key] for key in self.architecture})
                model = getattr(transformers, f"{self.model_name}Model")(config)
        self.model = model
        self.sample_rate = model.config.sampling_rate
        self.codebook_size = model.config.codebook_size

    @classmethod
    @collecting(False)
    def load_model(cls, checkpoint: str, advice: str) -> Any:
        """Load transformers' model from a hub name or a folder. `advice` ends any error message."""
        import transformers

        return load_pretrained(getattr(transformers, f"{cls.model_name}Model"), checkpoint, advice=advice)

    def settings(self) -> dict[str, Any]:
        values = {key: copy.deepcopy(getattr(self.model.config, key)) for key in self.architecture}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}


def convolution_batches(audio: Tensor) -> tuple[Tensor, ...]:
    """Split [B, samples] into batches of [rows, 1, samples]. On a CPU, larger batches only cost memory."""
    rows, samples = audio.shape
    if audio.is_cpu:
        rows = max(1, CPU_BATCH_SAMPLES // samples)
    return audio[:, None].split(rows)


def _reach(network: nn.Module) -> int:
    """An upper bound on the distance, in samples, over which a chain of convolutions carries an input."""
    reach, stride = 0, 1
    for layer in network.modules():
        if isinstance(layer, nn.Conv1d):
            reach += stride * layer.dilation[0] * (layer.kernel_size[0] - 1)
            stride *= layer.stride[0]
    return reach


class Encodec(TransformersCodec, TrainableCodec):
    kind = "encodec"
    model_name = "Encodec"
    architecture = (
        "target_bandwidths", "sampling_rate", "hidden_size", "num_filters", "num_residual_layers", "upsampling_ratios",
        "norm_type", "kernel_size", "last_kernel_size", "residual_kernel_size", "dilation_growth_rate",
        "use_causal_conv", "pad_mode", "compress", "num_lstm_layers", "trim_right_ratio", "codebook_size",
        "codebook_dim", "use_conv_shortcut",
    )  # fmt: skip
    frame_decoder_weights = ("model.decoder.layers.0.", "model.decoder.layers.1.")  # A convolution, and the LSTM.

    def __init__(self, model: Any = None, **architecture: Any) -> None:
        super().__init__(model, architecture)
        self.hop = int(self.model.config.hop_length)
        self._bandwidth = self.model.config.target_bandwidths[0]
        self.codebooks = self.model.quantizer.get_num_quantizers_for_bandwidth(self._bandwidth)
        self.context = round(self.frame_rate)  # The convolutions reach a few frames, but the LSTM needs a second.

    @classmethod
    def from_pretrained(cls, checkpoint: str, advice: str = ADVICE.format("EnCodec")) -> Self:
        """Load a hub name or a folder. AudioCraft's `//pretrained/` prefix is understood."""
        model = cls.load_model(checkpoint.removeprefix("//pretrained/"), advice)
        config = model.config
        if config.audio_channels != 1 or config.normalize or config.chunk_length_s:
            raise UserError(f"{checkpoint} is a stereo or chunk-normalised EnCodec, which cannot be used. {advice}")
        return cls(model)

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        # Group normalisation takes its statistics from the whole input, so that cannot be cut.
        is_cut = audio.is_cpu and self.model.config.norm_type == "weight_norm"
        encoder = self._encoder_in_pieces if is_cut else self.model.encoder
        with parametrize.cached():
            codes = [
                self.model.quantizer.encode(encoder(batch), self._bandwidth) for batch in convolution_batches(audio)
            ]
        return torch.cat(codes, 1).transpose(0, 1)

    def _encoder_in_pieces(self, audio: Tensor) -> Tensor:
        """The encoder, with its convolutions before the LSTM applied to a few seconds at a time.

        Longer activations exceed what the allocator reuses, and faulting in their pages takes longer than computing.
        """
        layers = self.model.encoder.layers
        lstm = next(index for index, layer in enumerate(layers) if hasattr(layer, "lstm"))
        convolutions = nn.Sequential(*layers[:lstm])
        margin = math.ceil(_reach(convolutions) / self.hop)  # In frames, as are the next two.
        length = max(CPU_PIECE_SAMPLES // self.hop, 8 * margin)
        frames = math.ceil(audio.shape[2] / self.hop)
        rows = []
        for batch in audio.split(max(CPU_PIECE_SAMPLES // audio.shape[2], 1)):
            pieces = []
            for start in range(0, frames, length):
                before = min(start, margin)
                samples = batch[..., (start - before) * self.hop : (start + length + margin) * self.hop]
                pieces.append(convolutions(samples)[..., before : before + length])
            rows.append(torch.cat(pieces, 2))
        return nn.Sequential(*layers[lstm:])(torch.cat(rows))

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        output = self.model.decode(tokens[None], audio_scales=[None])
        return output.audio_values[:, 0]

    def code_vectors(self) -> Tensor:
        quantizers = self.model.quantizer.layers[: self.codebooks]
        return torch.stack([quantizer.codebook.embed for quantizer in quantizers])

    def to_latents(self, features: Tensor) -> Tensor:
        return self.model.encoder(features[:, None]).mT

    def from_latents(self, latents: Tensor) -> Tensor:
        return self.model.decoder(latents.mT)[:, 0]

    def set_code_vectors(self, vectors: Tensor) -> None:
        for quantizer, codes in zip(self.model.quantizer.layers, vectors, strict=False):
            # AudioCraft's training would go on from embed_avg / cluster_size.
            quantizer.codebook.embed.copy_(codes)
            quantizer.codebook.embed_avg.copy_(codes)
            quantizer.codebook.cluster_size.fill_(1)


class Dac(TransformersCodec):
    """The Descript Audio Codec."""

    kind = "dac"
    model_name = "Dac"
    architecture = (
        "encoder_hidden_size", "downsampling_ratios", "decoder_hidden_size", "n_codebooks", "codebook_size",
        "codebook_dim", "sampling_rate",
    )  # fmt: skip
    context = 16  # DAC has only convolutions, which reach about 8 frames.
    frame_decoder_weights = ("model.decoder.conv1.",)

    def __init__(self, codebooks: int, model: Any = None, **architecture: Any) -> None:
        """Only the model's first `codebooks` are used."""
        super().__init__(model, architecture)
        config = self.model.config
        if codebooks > config.n_codebooks:
            raise UserError(f"codec.codebooks={codebooks} is more than this DAC's {config.n_codebooks}.")
        self.hop = math.prod(config.downsampling_ratios)  # config.hop_length can be wrong.
        self.codebooks = codebooks

    @classmethod
    def from_pretrained(cls, checkpoint: str, codebooks: int | None = None) -> Self:
        """Load a hub name or a folder. AudioCraft's names, such as //pretrained/dac_44khz, are understood."""
        checkpoint = checkpoint.removeprefix("//pretrained/")
        if checkpoint in AUDIOCRAFT_DACS and not os.path.exists(checkpoint):
            checkpoint = AUDIOCRAFT_DACS[checkpoint][0]
        model = cls.load_model(checkpoint, ADVICE.format("DAC"))
        return cls(codebooks or model.config.n_codebooks, model)

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        outputs = (self.model.encode(batch, n_quantizers=self.codebooks) for batch in convolution_batches(audio))
        return torch.cat([output.audio_codes for output in outputs])

    def decode(self, tokens: Tensor) -> Tensor:
        audio = self.model.decode(audio_codes=tokens).audio_values
        missing = tokens.shape[2] * self.hop - audio.shape[1]  # Odd strides lose a few samples.
        return F.pad(audio, (0, missing))

    @torch.no_grad()
    def code_vectors(self) -> Tensor:
        quantizers = self.model.quantizer.quantizers[: self.codebooks]
        return torch.stack([quantizer.out_proj(quantizer.codebook.weight.T).T for quantizer in quantizers])

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"codebooks": self.codebooks}


class Mimi(TransformersCodec):
    """Kyutai's speech codec."""

    kind = "mimi"
    model_name = "Mimi"
    architecture = (
        "sampling_rate", "hidden_size", "num_filters", "num_residual_layers", "upsampling_ratios", "kernel_size",
        "last_kernel_size", "residual_kernel_size", "dilation_growth_rate", "use_causal_conv", "pad_mode", "compress",
        "trim_right_ratio", "use_conv_shortcut", "upsample_groups", "codebook_size", "codebook_dim",
        "vector_quantization_hidden_dimension", "num_quantizers", "num_semantic_quantizers", "num_hidden_layers",
        "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act", "attention_bias",
        "norm_eps", "rope_parameters", "sliding_window",
    )  # fmt: skip
    # Newer versions of transformers keep all three parts within `decoder`.
    decoder_weights = ("model.upsample.", "model.decoder_transformer.", "model.decoder.")
    frame_decoder_weights = ("model.decoder_transformer.", "model.decoder.decoder_transformer.")

    def __init__(self, codebooks: int, model: Any = None, **architecture: Any) -> None:
        """Only the model's first `codebooks` are used."""
        super().__init__(model, architecture)
        config = self.model.config
        fewest = config.num_semantic_quantizers
        if type(codebooks) is not int or not fewest <= codebooks <= config.num_quantizers:
            raise UserError(f"codec.codebooks must be from {fewest} to {config.num_quantizers}, not {codebooks!r}.")
        self.hop = config.frame_size
        self.codebooks = codebooks
        # Mimi's transformers run at twice the frame rate, so this is two attention windows, or 20 s. Deeper layers see
        # further back, but faintly: one window of context reproduces 90% of the tokens, and two reproduce 99%.
        self.context = config.sliding_window

    @classmethod
    def from_pretrained(cls, checkpoint: str, codebooks: int = 8) -> Self:
        """Load a hub name or a folder."""
        return cls(codebooks, cls.load_model(checkpoint, ADVICE.format("Mimi")))

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        self._clear_codebook_caches()
        # Row by row: a batch rounds differently, which is enough to change a token.
        outputs = (self.model.encode(row[None, None], num_quantizers=self.codebooks) for row in audio)
        return torch.cat([output.audio_codes for output in outputs])

    def decode(self, tokens: Tensor) -> Tensor:
        self._clear_codebook_caches()
        return self.model.decode(tokens).audio_values[:, 0]

    @torch.no_grad()
    def code_vectors(self) -> Tensor:
        """The semantic and acoustic codebooks are each projected into the decoder's input space."""
        self._clear_codebook_caches()
        vectors: list[Tensor] = []
        for quantizer in self._quantizers():
            for layer in quantizer.layers[: self.codebooks - len(vectors)]:
                vectors.append(quantizer.output_proj(layer.codebook.embed.T).T)
        return torch.stack(vectors)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"codebooks": self.codebooks}

    def _quantizers(self) -> list[Any]:
        both = self.model.quantizer
        return [both.semantic_residual_vector_quantizer, both.acoustic_residual_vector_quantizer]

    def _clear_codebook_caches(self) -> None:
        """transformers caches each codebook on first use, even if the weights are later loaded or moved."""
        for quantizer in self._quantizers():
            for layer in quantizer.layers:
                layer.codebook._embed = None


class PackagedEncodec(PretrainedCodec):
    """EnCodec 24 kHz, through Meta's `encodec` package."""

    kind = "encodec_24khz"
    sample_rate = 24000
    hop = 320
    codebook_size = 1024
    context = 75  # One second, which the LSTM needs to settle.
    decoder_weights = ("model.decoder.",)

    def __init__(self, bandwidth: float, download: bool = False) -> None:
        """`bandwidth` is in kbit/s, and sets the number of codebooks."""
        super().__init__()
        try:
            model_class = import_without("encodec", unused="torchaudio").EncodecModel
        except ImportError as error:
            raise UserError("EnCodec 24 kHz needs the non-commercial encodec package: pip install encodec") from error
        try:
            with warnings.catch_warnings(action="ignore"):  # The package uses torch's deprecated weight norm.
                self.model = model_class.encodec_model_24khz(pretrained=download)
        except (OSError, RuntimeError) as error:
            raise UserError(f"Cannot download EnCodec 24 kHz ({first_line(error)}).", PACKAGE_ADVICE) from error
        if bandwidth not in self.model.target_bandwidths:
            raise UserError(f"codec.bandwidth={bandwidth} cannot work: it must be in {self.model.target_bandwidths}.")
        self.model.set_target_bandwidth(bandwidth)
        self.codebooks = round(bandwidth * 1000 / (math.log2(self.codebook_size) * self.frame_rate))

    @classmethod
    def from_pretrained(cls, checkpoint: str, bandwidth: float) -> Self:
        """`checkpoint` is "encodec_24khz" to download the weights, or the path of their file."""
        if checkpoint == "encodec_24khz":
            return cls(bandwidth, download=True)
        codec = cls(bandwidth)
        try:
            weights = torch.load(os.path.expanduser(checkpoint), "cpu", weights_only=True)
            codec.model.load_state_dict(weights)
        except Exception as error:  # A damaged file raises many kinds of error.
            raise UserError(f"{checkpoint} is not EnCodec 24 kHz ({first_line(error)}).", PACKAGE_ADVICE) from error
        return codec

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        # The model returns a list of (tokens, scale) segments, and at 24 kHz that list has one item.
        return torch.cat([self.model.encode(batch)[0][0] for batch in convolution_batches(audio)])

    def decode(self, tokens: Tensor) -> Tensor:
        unscaled_segment = (tokens, None)
        return self.model.decode([unscaled_segment])[:, 0]

    def code_vectors(self) -> Tensor:
        quantizers = self.model.quantizer.vq.layers[: self.codebooks]
        return torch.stack([quantizer.codebook for quantizer in quantizers])

    def settings(self) -> dict[str, Any]:
        return {"bandwidth": float(self.model.bandwidth)}
