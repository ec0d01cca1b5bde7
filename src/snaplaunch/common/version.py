"""The version of snaplaunch."""

__version__ = "0.3.0"
