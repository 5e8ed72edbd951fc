name: Set up
description: Installs Python, and restores a cached environment
inputs:
  environment:
    description: dev, horovod or xla
    required: true
  python:
    description: The Python version
    default: "3.11"
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v7
      id: python
      with:
        python-version: ${{ inputs.python }}
    - uses: actions/cache@v6
      with:
        path: ~/.cache/instep
        key: ${{ inputs.environment }}-${{ runner.os }}-${{ steps.python.outputs.python-version }}-${{ hashFiles('requirements/*.txt', 'scripts/*.sh') }}
