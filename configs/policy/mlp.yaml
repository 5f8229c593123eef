# Two small layers, whatever the observation.
encoder: mlp
hidden: [64, 64]
activation: tanh
layer_norm: false
