# @package _global_
optim:
  # The optim group sets either optimizer (adamw, muon or dadam) or _target_, which is any torch optimizer.
  # A _target_ is given lr, and every key that you add to this section, such as optim.momentum=0.9.
  lr: ${by_start:3e-4,2e-5,2e-4}  # The peak learning rate.
  steps: null  # Optimizer updates in the run. By default epochs times updates_per_epoch.
  epochs: ${by_start:10,1}
  updates_per_epoch: ${by_start:${by_passes:10,50,2000},${by_passes:50,100,${if_cpu:500,1000}}}
  patience: null   # Stop early after this many validations without a new best.
  max_norm: 1.0    # Clip the gradient to this norm. null turns clipping off.
  max_skipped: 10  # An update that is not finite is skipped. This many in a row stop the run.
  adam:  # Arguments of adamw, muon and dadam. A _target_ does not read them.
    betas: [0.9, 0.95]
    eps: 1e-8
    weight_decay: ${by_start:0.1,0.01}  # No optimizer applies weight decay to biases or normalisation gains.
  ema:  # An exponential moving average of the weights, which validation, generate and export use.
    use: true
    decay: 0.99
    updates: 10   # Steps between updates of the average.
    device: auto  # Where the average is kept: auto is the model's device, and cpu saves GPU memory.

schedule:
  # The schedule group sets either lr_scheduler (cosine, or null for a constant rate) or _target_, which is any torch
  # scheduler. A _target_ is given every key that you add to this section, and is stepped after each update.
  cosine:
    warmup: ${within_run:${by_start:500,20}}  # Steps of linear warm-up.
    lr_min_ratio: 0.0  # The final learning rate, as a fraction of optim.lr.
    cycle_length: 1.0  # The length of the decay, as a multiple of the steps after the warm-up.
    start: 0           # The step at which the warm-up begins. Adding recordings to a finished run sets it.
