"""The plugin's side in pytest's own process."""
