"""Starting a supervisor in a pane of tmux."""
