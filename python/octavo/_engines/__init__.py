"""The plug-ins for serving engines. Only these import an engine."""
