"""The stages of the per-sample chain, which `processing/pipeline.py` connects.

Each stage receives chunks through `process`. Its output depends neither on how the samples are divided into chunks nor
on later samples. NaN marks a missing value: a stage outputs NaN for it and leaves that column's state unchanged.
`Chunk` describes the order of the columns.

The inner loops are numba kernels. A kernel updates its stage's state in place, so the state is stored in arrays, whose
entries are named by index constants.
"""
