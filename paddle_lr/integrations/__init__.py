"""Glue for the loops that train with a section: PaddleNLP's trainers, `paddle.Model`, and plain ones."""
