# Add a GRU to whichever encoder is in use.
recurrent: gru
