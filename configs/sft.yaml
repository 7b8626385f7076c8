# The warm start alone. Everything else comes from the task's file.
steps: 0
