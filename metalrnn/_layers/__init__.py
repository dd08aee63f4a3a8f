"""The front end for NumPy arrays and `mr.Tensor`s: recurrent layers and the LSTM's gates."""
