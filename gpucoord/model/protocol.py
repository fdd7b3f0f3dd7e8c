"""Which clients and coordinators can talk. Each side works with any other that is not below its `OLDEST`.

1 is version 0.1, for one account. 2 adds callers and teams.
"""

PROTOCOL = 2
OLDEST_CLIENT = OLDEST_COORDINATOR = 1
WITH_TEAMS = 2
