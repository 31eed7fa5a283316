"""Run a script on the stand-in GPU."""

import importlib
import runpy
import sys

from support.gpu import backend

backend.load()
importlib.import_module("support.gpu.device").plug_in()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
