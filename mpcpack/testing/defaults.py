"""What the pytest plugin and the unittest base class agree on."""

TIMEOUT = 300  # seconds; without a limit, one test that hangs would end the whole run
