"""Task Builders: finding them, fetching a Task's objects, and relaying our messages."""
