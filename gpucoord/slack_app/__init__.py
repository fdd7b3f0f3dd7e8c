"""The Slack app: its connection, its board and its direct messages. It is loaded only if the config has [slack].

What people ask of it is answered in `coordinator/server/chat`.
"""
