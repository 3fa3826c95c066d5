"""A user's file into features and a target."""
