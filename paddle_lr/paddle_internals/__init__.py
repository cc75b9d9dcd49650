"""Every use of the private API of Paddle and PaddleNLP, each with its reason."""
