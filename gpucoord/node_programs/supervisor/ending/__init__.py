"""The end of a job: stopping its processes, noticing that they are idle, and finding why it failed."""
