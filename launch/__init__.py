"""The command line, process launch and the demo."""

from datamodules.core.renaming import MovedModules
from launch import _moved

MovedModules(__name__, _moved.PATHS).install()
