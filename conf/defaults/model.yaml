# @package _global_
init_from: ${continue_from}  # A model to fine-tune: a run, a checkpoint, an export, a MusicGen or a Parler-TTS.
continue_from: null          # AudioCraft's name for init_from.
cpu_defaults: null           # Small batches and few steps. By default true if a run starts from init_from on a CPU.
plugins: []  # Modules with the custom classes of the model that init_from names. --plugin MODULE adds one.
lora:
  rank: 0           # 0 turns LoRA off, and trains every weight.
  alpha: null       # LoRA's update is scaled by alpha / rank. By default alpha is twice the rank.
  base_dtype: auto  # bfloat16 halves the frozen matrices' memory. auto chooses it under bfloat16 autocast, else float32.
freeze: null            # Patterns of weight names not to train, such as [conditioner,lm.transformer.blocks.?.*].
start_from_codes: true  # Initialise a new model's token embeddings from the codec's codebook vectors.

compression_model_checkpoint: facebook/encodec_32khz  # The frozen codec: a hub name, a folder, or a codec's run.
sample_rate: null  # Always the codec's. If you set it, it is only checked against the codec.
channels: 1        # 2 for stereo music. A fine-tune can make a mono model stereo, and a stereo model stays stereo.

model:  # Your own subclasses of audiotrain.nn's classes. Keys beside a _target_ are that class's arguments.
  _target_: null               # A LanguageModel. By default the built-in one, or with init_from the base model's.
  block: {_target_: null}      # A Block: one layer of the transformer.
  attention: {_target_: null}  # An Attention: the self-attention in each block.

# losses.NAME._target_ adds an audiotrain.Loss, which is logged as train/NAME.
# losses.NAME.weight scales it, or scales a built-in loss such as ce.
losses: {}

codebooks_pattern:  # How the codec's codebooks are interleaved. With init_from, what is unset is the base model's.
  modeling: null  # delay or parallel. By default delay, unless the codec's codebooks are independent.
  delay:
    delays: null  # The delay of each stream, in steps. By default codebook k is delayed by k steps.

transformer_lm:  # The model group sets dim, num_layers and num_heads.
  hidden_scale: 4  # The width of the feed-forward layers, as a multiple of dim.
  dropout: 0.0
  checkpointing: false  # Recompute activations in the backward pass: a third more time, and far less memory.
  rotary: false         # Rotary position embeddings in place of sinusoids.
  progress: false       # For speech: bias each frame's attention towards the matching part of the transcript.
