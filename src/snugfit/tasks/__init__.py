"""One folder for each kind of task. `registry` lists the tasks, and `spec` and `task` say what each provides."""
