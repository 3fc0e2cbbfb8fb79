"""The rules, as pure tables: a task's life cycle, the caps, and what each gate refuses."""
