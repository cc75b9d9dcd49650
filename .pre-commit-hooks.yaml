- id: paddle-lr-check
  name: paddle-lr check
  description: Find mistakes in learning-rate configs.
  entry: paddle-lr check --skip-fragments
  language: python
  types: [yaml]
  additional_dependencies: ["paddlepaddle>=2.6.2,<3.4", setuptools]
  require_serial: true  # Paddle takes longer to import than the files take to check.
