"""Reading and checking configs. Nothing here imports Paddle."""
