"""From a command line or a config to a running job."""
