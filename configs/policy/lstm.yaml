# Add an LSTM to whichever encoder is in use.
recurrent: lstm
