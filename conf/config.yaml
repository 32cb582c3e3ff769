# The root config. Hydra merges the list below from top to bottom, and the command line comes last.
# Choose another option with GROUP=OPTION, and set a key with KEY=VALUE. `--cfg job` prints the result.
defaults:
  - _self_
  # Every key, with its default and its meaning. Where AudioCraft has a key for the same thing, its name is used.
  - defaults/data
  - defaults/model
  - defaults/conditioners
  - defaults/optim
  - defaults/training
  # An option of these three groups is applied on top of the solver's settings, when you choose it yourself.
  - optim: adamw
  - schedule: cosine
  - conditioner: t5
  - callbacks: default
  - codec: encodec_32khz
  - dset: audio/default
  - solver: musicgen  # A training recipe. It chooses from the groups above, and the size from model/.
  - logger: null

run_dir: null          # The folder for checkpoints, logs and samples. By default runs/<solver>-<dset>.
resume_from: null      # A checkpoint or a run to continue. By default the newest checkpoint in run_dir.
from_checkpoint: null  # Which checkpoint of resume_from, or else of init_from: best, last or a step.
seed: 2036

solver:
  _target_: null  # Your subclass of audiotrain.Solver, the LightningModule. Keys beside it are its arguments.

hydra:
  run: {dir: ""}                # Another name for run_dir, in which ${...} is expanded.
  sweep: {dir: "", subdir: ""}  # For --multirun. By default run_dir, and a name made of each job's values.

# Some defaults are computed from other keys. Setting such a key replaces the computation.
#   ${by_start:A,B,C}        A from scratch, B from init_from or the base voice, and C, if given, with LoRA.
#   ${by_minutes:A,B,C,D,E}  A for under 10 minutes of training audio, B under 30, C under 60, D under 300, or else E.
#   ${by_passes:N,A,B}       The number of steps that make N passes over the training audio, at least A and at most B.
#   ${within_run:A}          A steps, but at most a quarter of the run.
#   ${if_speech:A,B}         A for speech and B for music.
#   ${if_base:A,B}           A with speech.base=true and no init_from, or else B.
#   ${if_frozen:A,B}         A if freeze is set, or else B.
#   ${if_cpu:A,B}            A with cpu_defaults, as in a fine-tune without a GPU, or else B.
#   ${total_steps:}          The number of optimizer updates in the run.
