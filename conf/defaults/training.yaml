# @package _global_
autocast: true        # Mixed precision.
autocast_dtype: auto  # auto is 16 bits on a GPU. On a CPU it is float32, or bfloat16 for a wide model with AMX.
compile: false        # Compile the transformer's blocks with torch.compile.
profile: false        # Write a torch profiler trace of three steps to trace.json in the run folder.

# Whatever has an every_steps also happens at the last step, and 0 turns it off.
valid:
  every_steps: ${by_start:${by_passes:5,20,500},${by_passes:5,10,100}}
checkpoint:  # The last step, and each step with a new best validation loss, are always saved.
  every_steps: ${by_start:500,100}
  every_minutes: 15
  keep_last: 3      # How many recent checkpoints are kept beside the best one. null keeps all.
  check_disk: true  # Refuse to start if the checkpoints would not fit on the disk.
logging:
  every_steps: 10
  log_tensorboard: true
loggers: {}  # More Lightning loggers, each with a _target_. logger=csv and logger=wandb add those two.
evaluate:  # Run the evaluate command's metrics during training.
  every_steps: 0
  num_samples: 32
  metrics: null                     # A list of the plug-in metrics to compute. By default all that are registered.
  scorer: laion/clap-htsat-unfused  # For music: a CLAP model, another audio encoder, or none.
  asr: openai/whisper-base          # For speech: the recogniser that measures the word error rate.
generate:  # Samples that are generated during training.
  every_steps: ${by_start:2000,250}
  prompts: null  # By default captions from the data.
  lm:  # These also become the trained model's defaults for generating.
    use_sampling: true  # If false, always take the most likely token.
    temp: 1.0
    top_k: 250
    top_p: 0.0          # 0 turns nucleus sampling off.
    gen_duration: null  # Seconds in each sample during training. By default dataset.segment_duration.

deadlock:  # With several devices: end the job if a rank starts no batch for `timeout` seconds.
  use: false
  timeout: 600
fsdp:  # With several devices: shard the weights, gradients and optimizer state among them.
  use: false

trainer:  # Arguments of Lightning's Trainer.
  accelerator: auto
  devices: auto
