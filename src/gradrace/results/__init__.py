"""Plain records and errors."""
