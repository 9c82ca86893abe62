"""Methods that use chains for something other than draws from one target."""
