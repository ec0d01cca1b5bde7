# A workstation: the launcher's own interpreter, and output inside the run folder.
before_train_commands: []
