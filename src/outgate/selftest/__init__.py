"""The self-test behind `outgate verify`: real cells try forbidden actions on our own canaries. Internal."""
