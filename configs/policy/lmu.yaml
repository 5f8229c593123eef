# Add a Legendre memory unit to whichever encoder is in use.
recurrent: lmu
