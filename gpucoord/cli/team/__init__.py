"""The parts of commands that change the team: its members, their links to Slack, and its nodes."""
