"""The plugin's side inside a rank."""
