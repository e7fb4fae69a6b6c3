"""A lab's settings: their schema and defaults, the TOML loader, and liblsl's network configuration."""
