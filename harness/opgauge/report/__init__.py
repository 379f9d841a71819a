"""Results as a terminal table, JSON, JUnit and HTML, with a diagnosis of each failure."""
