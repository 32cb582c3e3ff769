# D-Adaptation's Adam, which MusicGen was trained with. It finds its own learning rate, and multiplies it by lr.
_target_: null
optimizer: dadam
lr: 1
