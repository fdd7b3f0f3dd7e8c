"""What each view shows, as plain functions of a `Scene`."""
