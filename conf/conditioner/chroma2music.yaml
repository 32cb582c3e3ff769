# @package _global_
# AudioCraft's conditioner of this name: T5 and a melody, with the dropout rates of MusicGen's melody models.
conditioners:
  description:
    model: t5
    t5: {word_dropout: 0.2}
  melody: {use: true, dropout: 0.5}
classifier_free_guidance: {training_dropout: 0.2, inference_coef: 3.0}
dataset:
  train: {merge_text_p: 0.25, drop_desc_p: 0.5, drop_other_p: 0.5, other_p_keeps: true}
