"""Answering `/gpu` and buttons in Slack. Each action is an ordinary operation, made for the linked member."""
