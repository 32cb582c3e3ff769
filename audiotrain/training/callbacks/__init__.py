"""Everything round the training step. `conf/callbacks/default.yaml` lists them in the order they run."""
