"""Reports on a session or a period: `builder` gathers the data, and `page` renders it."""
