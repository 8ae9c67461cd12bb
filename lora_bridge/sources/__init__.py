"""From whatever a user gives to an open adapter, with the tools in the table."""
