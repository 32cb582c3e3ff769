# @package _global_
conditioners:  # conditioners.NAME._target_ adds an audiotrain.FrameConditioner or a text encoder of your own.
  # The text encoder. The conditioner group sets description.model to one of the kinds below, to a plug-in's kind, or
  # to null for no text. Only the chosen kind's section is read. transcript and phones make the model a speech model.
  description:
    t5:  # A frozen, pretrained T5 that reads captions.
      name: google-t5/t5-base  # A hub name or a folder.
      word_dropout: 0.3        # The probability that each word of a training caption is left out.
    builtin:  # A small transformer that reads captions, and is trained with the model.
      dim: 128
      num_layers: 1
      num_heads: 4
      max_words: 8192  # The size of its vocabulary, at most.
      word_dropout: 0.0
    transcript:  # A transformer that reads a transcript's characters or phonemes, for tts.
      dim: 256
      num_layers: 4
      num_heads: 4
    phones:  # Reads phonemes that are aligned with the audio, for tts/voice.
      dim: 128
      num_layers: 3
      dropout: 0.2
  labels:
    names: null    # The tags that get a learnt embedding. By default the artist, or for speech the speaker.
    dropout: 0.25  # The probability that a label is left out in training.
  beat:
    use: ${if_speech:false,true}  # Tell each frame its place in the bar, if any of the training audio has a clear beat.
    dropout: 0.15  # The probability that only the beat grid is left out, so that the model also works without a tempo.
  melody:
    use: false    # Condition on a melody. In training, each segment is given its own chromagram.
    place: auto   # prefix, as in MusicGen, or sum, which learns much faster. auto is prefix with EnCodec and T5.
    dropout: 0.2  # The probability that only the melody is left out, so that the model also works without one.

speech:  # For speech models only.
  language: null       # For spelling out numbers, and for phonemes. By default the data's language column, or else en.
  phonemes: false      # Read phonemes in place of characters. It needs the phonemes extra.
  base: false          # Start tts/voice from the built-in base voice. `aligner` takes only the base's aligner.
  lexicon: null        # A file of your own pronunciations, such as "Nguyen = win". It is stored with the model.
  end_token: true      # Train the model to predict where an utterance ends.
  length_jitter: 0.05  # The relative error that training adds to the length that transformer_lm.progress is told.
  ctc_weight: 0.0      # The weight of an extra CTC loss, which reads the transcript back from the model's states.
  input_noise: 0.7     # For tts/voice: noise on the past frames' code vectors, so that the model relies on the phonemes.

classifier_free_guidance:
  training_dropout: 0.3  # The probability that all of a training example's conditions are left out.
  inference_coef: 3.0    # The default strength of guidance when generating. 1 turns it off.
