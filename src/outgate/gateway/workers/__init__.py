"""Internal. `serve --workers N`: a master process binds the listeners and forks the workers."""
