"""Which clients and coordinators can talk. Each side works with any other that is not below its `OLDEST`.

1 is version 0.1, for one account. 2 adds callers and teams. 3 adds the queue: its flags, limits and boosts.
"""

PROTOCOL = 3
OLDEST_CLIENT = OLDEST_COORDINATOR = 1
WITH_TEAMS = 2
WITH_QUEUE = 3
