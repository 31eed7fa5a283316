"""CMAP, phrase recall and referring accuracy as plain functions. Nothing here imports torch.

Each metric reduces a sample to a small result as it arrives. A table joins those results, and scores them under
any weights on the samples, which is all that resampling needs.
"""
