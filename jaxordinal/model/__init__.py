"""What a model is: its shape, its parameters, a batch of its rows, its penalty and its internal units."""
