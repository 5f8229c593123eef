# A private MLP, multiplied by an LSTM over what is public. For games such as bridge.
hidden: [128, 128]
public_hidden: [128]
recurrent: lstm
memory_size: 128
