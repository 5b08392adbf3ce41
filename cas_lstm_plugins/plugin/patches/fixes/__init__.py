"""Bug fixes. They hold for every model and task, and none of them depends on this package's tasks."""
