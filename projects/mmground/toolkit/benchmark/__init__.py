"""The measurements of `mmground benchmark`. Importing this package is light: the models live in worker processes."""
