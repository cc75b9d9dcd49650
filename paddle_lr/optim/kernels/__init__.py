"""Fused steps for the CPU and the GPU. Nothing here imports Paddle."""
