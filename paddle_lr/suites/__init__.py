"""Translators from the configs of Paddle's suites to our section. Nothing here imports Paddle."""
