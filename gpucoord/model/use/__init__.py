"""What has been used: by the team, by one person, and by one lease."""
