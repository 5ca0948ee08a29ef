"""Internal. `outgate verify`: real cells attempt what is forbidden, against canaries of our own."""
