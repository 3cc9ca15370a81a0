"""The `tritune` command."""
