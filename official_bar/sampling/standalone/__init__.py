"""The code that runs an export without TensorFlow.

An export carries `sampler.py` as `sample.py`, and the runner of its format as
`runner.py`. These files therefore import neither each other nor this package.
"""
