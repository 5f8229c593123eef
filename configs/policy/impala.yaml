# IMPALA's residual network. Vectors, such as the last reward, join its features before the LSTM.
encoder: impala
conv_features: 256
hidden: []
normalize_vectors: false
recurrent: lstm
memory_size: 256
