"""Every input of an elementwise operation, judged in flat memory."""
