# Also TensorBoard, in the run folder.
kind: tensorboard
