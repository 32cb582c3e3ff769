# @package _global_
losses:
  lookahead: {_target_: ideas.Lookahead, frames: 4, weight: 1.0}
