"""Readers of the benchmarks that have a scoring of their own.

Their records have `benchmark`, with the `name` of that scoring and what else it needs. Where each image has its own
list of classes, a record also has their `category_ids` and `class_prompts`.
"""
