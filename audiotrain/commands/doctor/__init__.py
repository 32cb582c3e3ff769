"""`doctor`: trying a job before it is paid for."""
