"""Work on a cluster from another machine, through the system's ssh."""
