"""The short process that sends one message through Apprise. The coordinator starts it, and never imports it."""
