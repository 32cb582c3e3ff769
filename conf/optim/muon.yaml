# Muon for the matrices in the transformer's blocks, and AdamW for the other weights, at one learning rate.
_target_: null
optimizer: muon
