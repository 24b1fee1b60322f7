"""The pool of past rechecks, and what it says about a new one."""
