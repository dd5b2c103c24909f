"""Split the joint states into blocks, so that no belief has to span more than one."""
