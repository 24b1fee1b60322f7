"""Label the rechecks of a trace, with a judge or without one."""
