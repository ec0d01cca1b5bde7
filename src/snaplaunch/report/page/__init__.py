"""The HTML page of `snaplaunch report`."""
