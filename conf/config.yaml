# Every key and its default. A solver changes some of them, and the command line comes last.
# Where AudioCraft has a key for a thing, its name is used.
# ${by_start:A,B,C} is A from scratch, B with init_from, and C, if given, with LoRA too.
# ${by_minutes:A,B,C,D,E} is A under 10 minutes of training audio, B under 30, C under 60, D under 300, and else E.
# ${by_passes:N,A,B} is the number of steps that go over the training audio N times, but at least A and at most B.
# ${within_run:A} is A steps, but at most a quarter of the run.
defaults:
  - _self_
  - callbacks: default
  - codec: encodec_32khz
  - dset: audio/default
  - solver: musicgen
  - logger: null

hydra:  # Empty for audiotrain's own folders.
  run: {dir: ""}                # Another name for run_dir, in which ${...} is expanded.
  sweep: {dir: "", subdir: ""}  # By default run_dir, and a name made of the job's values.

run_dir: null          # runs/<solver>-<dset>
resume_from: null      # A checkpoint or a run. By default the newest checkpoint in run_dir.
from_checkpoint: null  # best, last or a step, of the run that resume_from or else init_from names.
seed: 2036

init_from: ${continue_from}  # A model to fine-tune: a run, a checkpoint, an export, a MusicGen or a Parler-TTS.
continue_from: null          # AudioCraft's name for init_from.
lora:
  rank: 0      # 0 trains every weight.
  alpha: null  # The change is scaled by alpha / rank. By default twice the rank.
  base_dtype: float32  # bfloat16 halves the memory of the frozen matrices. What is stored keeps float32.
freeze: null   # Patterns of weights not to train, such as [conditioner,lm.transformer.blocks.?.*]
start_from_codes: true  # A new model's token embeddings start from the codec's own vectors.

compression_model_checkpoint: facebook/encodec_32khz  # A hub name or a folder.
sample_rate: null   # The codec's. If set, it must agree.
channels: 1         # 2 for stereo music. With init_from, a stereo model stays so and a mono one is grown.
autocast: true
autocast_dtype: auto  # bfloat16 on GPUs that have it, float16 on others, float32 on a CPU.
compile: false  # torch.compile for the transformer's blocks.
profile: false  # Write a torch profiler trace of three steps to trace.json in the run folder.

datasource:
  train: null         # A path, a pattern or an address, or a list of them. dset=PATH sets it.
  valid: null         # By default the corpus's own split, or else valid_fraction of train.
  evaluate: null      # Audited and held out.
  generate: null      # Whose captions prompt the samples. By default valid's.
  weights: null       # Each training source's share of the draws. By default they are pooled.
  valid_fraction: 0.05  # Of the duration.
  layout: null        # These four override what is recognised from the files.
  columns: null
  text_column: null
  encoding: null
  default_caption: null  # For clips that have none, or none. By default "my music" in a fine-tune.
  guess:              # Each guess that is made is printed.
    files: true       # Find a row's file by its name, where it is not at that path.
    tables: true      # Read a table of any name, if its rows name the folder's audio.
    splits: true      # Hold out folders and lists with names such as test and val.
    speakers: null    # Take speakers from folders. By default for speech, where the folders can be nothing else.
    language: true    # Take the language from the script, where only one language uses it.
  label:              # tts/voice cuts and transcribes a source that has no transcripts, into the run's folder.
    use: true
    asr: null         # A Whisper, by hub name or folder. By default openai/whisper-small.
    script: null      # A file with the text that was read.
  trim_silence: true  # Speech: leave out a long silence at a clip's ends.
  min_duration: 0.1
  max_duration: null  # For speech, by default dataset.segment_duration; for tts/voice, 600.
  max_dropped: 0.5    # Training refuses to start if a larger share of the clips is unusable.
  allow_change: false # Resume on data that has changed, with more steps if the run has too few left.
  minutes: null       # Of training audio, which a run measures at its start. Default steps and sizes follow it.
  max_sample_rate: null  # For AudioCraft's files. Any rate and channel count is converted.
  max_channels: null

dataset:
  batch_size: 16        # Segments in one update, over all devices.
  micro_batch_size: 4   # The most that one device holds at once. It changes memory, not results. auto finds it.
  segment_duration: 30
  num_workers: null     # None on a CPU, a few on a GPU.
  sample_on_duration: true
  sample_on_weight: true
  train:
    merge_text_p: 0.75  # How often tags join a description.
    drop_desc_p: 0.25   # How often they then replace it.
    drop_other_p: 0.25  # How often each tag is left out.
    other_p_keeps: false  # That is the chance of keeping a tag, as it is in AudioCraft.
  valid:
    num_samples: 512    # The most segments to validate on; null for all.
  generate:
    num_samples: 4

cache:
  use: true     # false reads, augments and encodes audio in every step.
  path: null    # $AUDIOTRAIN_CACHE, or else ~/.cache/audiotrain
  variants: 1   # Encodings of each training clip: the clean one, and the rest augmented.

augment:
  speeds: [0.9, 1.0, 1.1]  # Never applied under a caption that states a key or a tempo.
  transforms:
    shift: {_target_: audiotrain.data.augment.Shift, p: 1.0, seconds: 0.02}
    gain: {_target_: audiotrain.data.augment.Gain, p: 1.0, db: 4.0}
    # Off by default, because a model learns to make whatever it hears.
    noise: {_target_: audiotrain.data.augment.Noise, p: 0.0, min_snr_db: 35.0, max_snr_db: 50.0}
    filter: {_target_: audiotrain.data.augment.Filter, p: 0.0, max_highpass_hz: 120.0, min_lowpass_hz: 6000.0}

model:  # Your own subclasses of audiotrain.nn's classes. Keys beside a _target_ are its constructor's arguments.
  _target_: null  # A LanguageModel. By default the model family's own.
  block: {_target_: null}
  attention: {_target_: null}  # The self-attention.

plugins: []  # Modules with the custom classes of the model that init_from names. --plugin MODULE adds one.
losses: {}  # losses.NAME._target_ is an audiotrain.Loss, which is logged as train/NAME and scaled by losses.NAME.weight.

codebooks_pattern:
  modeling: null  # delay or parallel. By default delay, unless the codec's codebooks are independent.
  delay:
    delays: null  # The delay of each stream, in steps. By default codebook k runs k steps late.

transformer_lm:  # The model group sets dim, num_layers and num_heads.
  _target_: audiotrain.nn.TransformerConfig
  hidden_scale: 4
  dropout: 0.0
  checkpointing: false  # Compute activations again in the backward pass: a third more time, far less memory.
  rotary: false    # Rotary positions in place of sinusoids.
  progress: false  # Speech: each frame starts out attending to its own part of the text.

conditioners:
  description:
    model: t5  # t5, builtin or a plug-in's kind for captions, transcript or phones for speech, or null to ignore text.
    t5:
      _target_: audiotrain.nn.text_encoders.T5Encoder.for_captions
      name: google-t5/t5-base
      word_dropout: 0.3
    builtin:
      _target_: audiotrain.nn.text_encoders.BuiltinEncoder.for_captions
      dim: 128
      num_layers: 1
      num_heads: 4
      max_words: 8192
      word_dropout: 0.0
    transcript:
      _target_: audiotrain.nn.text_encoders.TranscriptEncoder.for_captions
      dim: 256
      num_layers: 4
      num_heads: 4
    phones:
      _target_: audiotrain.nn.phones.PhoneEncoder.for_captions
      dim: 128
      num_layers: 3
      dropout: 0.2
  labels:
    names: null   # Tags to learn an embedding for. By default the artist, or for speech the speaker.
    dropout: 0.25
  melody:
    use: false    # Follow a tune. Each training segment is given its own.
    place: auto   # prefix, as in MusicGen, or sum, which learns far sooner. By default prefix over EnCodec and T5.
    dropout: 0.2  # How often the tune alone is left out, so that the model also plays without one.

speech:  # Only where conditioners.description.model is transcript or phones.
  language: null   # For spelling out numbers, and for phonemes. By default the data's language column, or else en.
  phonemes: false  # Needs the phonemes extra.
  lexicon: null    # A file of your own pronunciations, such as "Nguyen = win". It is stored with the voice.
  end_token: true
  length_jitter: 0.05  # How far off, as a share, is the length that progress positions are given in training.
  ctc_weight: 0.0  # Of an extra loss that reads the transcript back from the model's states.
  input_noise: 0.7  # tts/voice: on the past frames' code vectors, so that the model leans on the phones.

classifier_free_guidance:
  training_dropout: 0.3
  inference_coef: 3.0

optim:
  steps: null  # Optimizer updates. By default epochs times updates_per_epoch.
  epochs: ${by_start:10,1}
  updates_per_epoch: ${by_start:${by_passes:10,50,2000},${by_passes:50,100,1000}}
  patience: null    # Stop after this many validations without a new best.
  optimizer: adamw  # adamw, dadam (with lr: 1) or muon.
  lr: ${by_start:3e-4,2e-5,2e-4}
  max_norm: 1.0
  max_skipped: 10   # Non-finite steps in a row that stop the run.
  adam:
    betas: [0.9, 0.95]
    eps: 1e-8
    weight_decay: ${by_start:0.1,0.01}
  ema:
    use: true
    decay: 0.99
    updates: 10     # Steps between updates of the average.
    device: auto    # The model's, or cpu to save GPU memory.

schedule:
  lr_scheduler: cosine  # null for a constant rate.
  cosine:
    warmup: ${within_run:${by_start:500,20}}
    lr_min_ratio: 0.0
    cycle_length: 1.0
    start: 0  # The step at which the warm-up begins. Adding recordings to a finished run sets it.

# Each of these also happens at the last step. 0 is never, though the last step and the best are always saved.
valid:
  every_steps: ${by_start:${by_passes:5,20,500},${by_passes:5,10,100}}
checkpoint:
  every_steps: ${by_start:500,100}
  every_minutes: 15
  keep_last: 3  # And the best. null keeps all.
  check_disk: true  # Refuse to start where the checkpoints cannot fit.
logging:
  every_steps: 10
  log_tensorboard: true
loggers: {}  # More of Lightning's, by _target_. logger=csv and logger=wandb add those two.
evaluate:  # What the evaluate command measures, during the run.
  every_steps: 0
  num_samples: 32
  metrics: null  # A list of the kinds of metric to measure. By default every registered one.
  scorer: laion/clap-htsat-unfused # For music: CLAP, another audio encoder, or none.
  asr: openai/whisper-base         # For speech.
generate:
  every_steps: ${by_start:2000,250}
  prompts: null  # By default captions from the data.
  lm:            # Also the model's defaults in `generate`.
    use_sampling: true
    temp: 1.0
    top_k: 250
    top_p: 0.0
    gen_duration: null  # Of samples during training. By default a segment.

deadlock:  # With several devices, end the job if a rank starts no batch for this many seconds.
  use: false
  timeout: 600
fsdp:  # With several devices, share out the weights, gradients and optimizer state between them.
  use: false

trainer:  # Passed to Lightning's Trainer.
  accelerator: auto
  devices: auto
