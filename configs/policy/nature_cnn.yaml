# The network of Mnih et al. (2015), on pixels scaled to between 0 and 1.
encoder: cnn
conv: [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
conv_features: 512
layer_norm: false
normalize_pixels: false
normalizer_warmup_steps: 0
