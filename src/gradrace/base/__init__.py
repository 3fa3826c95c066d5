"""What every layer needs: errors, checks, wording and safe files."""
