"""Pure functions of plain data: what a route costs, and which one to take."""
