"""Sending to webhooks, to commands and through Apprise. A URL is a password, so nothing here ever quotes one."""
