# Two small layers each for the actor and the critic.
encoder: mlp
hidden: [64, 64]
activation: tanh
layer_norm: false
recurrent: none
critic: separate
