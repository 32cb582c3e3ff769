# @package _global_
datasource:  # Where the audio is, and how it is read.
  train: null     # A path, a glob pattern or a URL, or a list of them. dset=PATH sets it.
  valid: null     # By default the dataset's own validation split, or else valid_fraction of train.
  evaluate: null  # A test set. It is checked with the rest and never trained on.
  generate: null  # Audio whose captions prompt the samples made during training. By default the validation set.
  weights: null   # How often each training source is drawn from, such as [3,1]. By default they are pooled.
  valid_fraction: 0.05  # The fraction of the duration to hold out for validation.
  # These four are detected from the files. Set one where the detection is wrong.
  layout: null       # The dataset's format, such as folder, table or kaldi.
  columns: null      # The names of a table's columns, in order.
  text_column: null  # The column that holds the captions or transcripts.
  encoding: null     # Of text files, such as cp1250.
  # The caption for clips without one, or `none` to leave them uncaptioned. By default "my music" in a fine-tune.
  default_caption: null
  guess:  # What may be guessed. Each guess that is made is printed.
    files: true     # Find a table row's audio by its file name, if it is not at the listed path.
    tables: true    # Use a table of any name, if its rows name the folder's audio.
    splits: true    # Hold out folders and lists with names such as test and val.
    speakers: null  # Take speakers from folder names. By default for speech, if the folders can mean nothing else.
    language: true  # Take the language from the writing system, if only one language uses it.
  label:  # tts/voice cuts and transcribes recordings that have no transcripts, into the run folder.
    use: true
    asr: null     # A Whisper model, by hub name or folder. By default openai/whisper-small.
    script: null  # A file with the text that was read aloud.
  trim_silence: true   # For speech: leave out a long silence at either end of a clip.
  clean: false         # For speech: reduce noise and echo. auto, as in tts/voice, cleans only the clips that have them.
  min_duration: 0.1    # In seconds. Shorter clips are dropped.
  max_duration: null   # Longer clips are dropped. For speech, by default dataset.segment_duration; for tts/voice, 600.
  max_dropped: 0.5     # Training refuses to start if a larger fraction of the clips is unusable.
  min_total_duration: 0  # Training refuses to start on fewer seconds of usable audio. tts/voice needs 10.
  allow_change: false  # Resume although the data has changed. Steps are added if the run has too few left.
  minutes: null        # Minutes of training audio, measured when a run starts. Default steps and sizes depend on it.
  # AudioCraft's dset files set these two. They limit nothing, because all audio is converted.
  max_sample_rate: null
  max_channels: null

dataset:  # How batches are made.
  batch_size: ${if_cpu:1,16}  # Segments in one optimizer update, over all devices.
  micro_batch_size: 4         # Segments on one device at once, or auto. It changes the memory needed, not the result.
  segment_duration: ${if_cpu:10,30}  # Seconds of audio in each training example.
  num_workers: null           # Data loader processes. By default none on a CPU, and a few on a GPU.
  sample_on_duration: true    # Draw longer clips more often.
  sample_on_weight: true      # Draw clips in proportion to the weights in their manifest.
  train:  # How a caption is made from a clip's description and tags.
    merge_text_p: 0.75    # The probability that the tags are added to the description.
    drop_desc_p: 0.25     # The probability that the tags then replace the description.
    drop_other_p: 0.25    # The probability that each tag is left out.
    other_p_keeps: false  # If true, drop_other_p is the probability of keeping a tag, as it is in AudioCraft.
  valid:
    num_samples: ${if_cpu:16,512}  # The most segments to validate on, or null for all.
  generate:
    num_samples: 4    # How many samples are generated each time during training.

cache:  # Audio is encoded to tokens once, into a cache that runs share.
  use: true    # If false, audio is read, augmented and encoded in every step.
  path: null   # By default $AUDIOTRAIN_CACHE, or else ~/.cache/audiotrain.
  variants: 1  # Cached versions of each training clip. The first is clean, and the others are augmented.

augment:
  speeds: [0.9, 1.0, 1.1]  # A clip whose caption states a key or a tempo keeps its speed.
  transforms:  # Each is applied with probability p. Add your own with augment.transforms.NAME._target_=CLASS.
    shift: {_target_: audiotrain.data.augment.Shift, p: 1.0, seconds: 0.02}
    gain: {_target_: audiotrain.data.augment.Gain, p: 1.0, db: 4.0}
    # These two are off by default, because a model learns to generate whatever it is trained on.
    noise: {_target_: audiotrain.data.augment.Noise, p: 0.0, min_snr_db: 35.0, max_snr_db: 50.0}
    filter: {_target_: audiotrain.data.augment.Filter, p: 0.0, max_highpass_hz: 120.0, min_lowpass_hz: 6000.0}
