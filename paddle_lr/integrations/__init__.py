"""Glue for the loops that train with a section: PaddleNLP's trainers and `paddle.Model`."""
